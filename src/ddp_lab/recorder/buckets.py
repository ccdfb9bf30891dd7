"""What stays the same about one of DDP's gradient buckets from step to step, so that it is asked only once.

Between two matrix products the caches are cold, and each question to a tensor takes ten microseconds.
"""

from dataclasses import dataclass

import torch

from ddp_lab.recorder.finiteness import exponents_of

_ATTRIBUTE = "_ddp_lab_bucket"  # on the tensor itself, so that this goes when DDP rebuilds or drops the bucket


@dataclass(frozen=True, slots=True)
class Bucket:
    group: str
    call: tuple[str, ...]  # an Issue's fields from `op` to `role`
    exponents: memoryview | None  # of some elements, where its memory can be read directly


def known(tensor: torch.Tensor) -> Bucket | None:
    return tensor.__dict__.get(_ATTRIBUTE)


def remember(tensor: torch.Tensor, group: str, call: tuple[str, ...]) -> None:
    tensor.__dict__[_ATTRIBUTE] = Bucket(group, call, exponents_of(tensor))
