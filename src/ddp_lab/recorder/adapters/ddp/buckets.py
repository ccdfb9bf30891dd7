"""Knows DDP's gradient buckets again, so that what stays the same from step to step is asked only once.

Between two matrix products the caches are cold, and each question to a tensor takes ten microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_lab.core.frames import caller_in_backward
from ddp_lab.core.runs.journal import Form
from ddp_lab.recorder.adapters.ddp.reductions import Reductions
from ddp_lab.recorder.collectives import Call, Collectives
from ddp_lab.recorder.finiteness import Finiteness, exponents_of
from ddp_lab.recorder.operators import Signature

_ATTRIBUTE = "_ddp_lab_bucket"  # on the tensor itself, so that this goes when DDP rebuilds or drops the bucket


@dataclass(frozen=True, slots=True)
class _Bucket:
    form: Form
    where: str | None  # of the backward pass that the form is for
    exponents: memoryview | None  # of some elements, where its memory can be read directly


class Buckets:
    def __init__(self, collectives: Collectives, reductions: Reductions, finiteness: Finiteness) -> None:
        self._collectives, self._reductions, self._finiteness = collectives, reductions, finiteness

    def issuing(self, signature: Signature, arguments: Sequence[Any], where: str | None) -> Call | None:
        """An all-reduce begins inside a backward pass. None if it is not of a DDP wrapper's gradients."""
        tensor = arguments[0][0]
        bucket = getattr(tensor, _ATTRIBUTE, None)
        if bucket is None or bucket.where != where:
            if not self._reductions.are_due or (caller := caller_in_backward()) in ("function", "thread"):
                return None
            form = self._collectives.describe_bucket(signature.group_in(arguments), tensor, where)
            bucket = _Bucket(form, where, exponents_of(tensor))
            if caller == "engine":  # a hook written in Python may send one tensor to several groups
                setattr(tensor, _ATTRIBUTE, bucket)
        call = self._collectives.issuing(bucket.form)
        call.ends_with_backward = True
        self._reductions.seqs[bucket.form.group] = call.seq
        if bucket.exponents is None:
            self._finiteness.look_at("gradient", tensor)
        else:
            self._finiteness.look_at_exponents("gradient", bucket.exponents)
        return call
