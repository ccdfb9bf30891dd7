"""What the recorder asks of a framework for parallel training. Each one's answers are in `adapters`."""

from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ddp_lab.recorder.collectives import Call, Purpose
from ddp_lab.recorder.operators import Signature

Named = dict[str, torch.Tensor]


class Patch(NamedTuple):
    """Around a method, run `before(adapter, args, kwargs)` and `after(adapter, args, before's value, result)`."""

    owner: Any
    name: str
    before: Callable[..., Any] | None = None
    after: Callable[..., Any] | None = None


class Replicas(NamedTuple):
    """Parameters that must be equal on all ranks of a group."""

    group: str
    parameters: Named
    moment: tuple[int, int]  # a Digest's `reduced` and `updates_since`: ranks are compared where these agree
    framework: str = ""  # that says so; this and the next two are a Layout's
    loose: Sequence[str] = ()
    presumed: Sequence[str] = ()
    joining: bool = False


class Adapter:
    """Knows nothing of any model. An adapter overrides what its framework can tell."""

    modules: tuple[str, ...]  # the framework's, which are patched once the script has imported them
    is_always_asked = False  # from that import on; else only from the first call of one of its patches

    def __init__(self) -> None:
        self._purposes: dict[int, Purpose | None] = {}  # by thread

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        """For one of its `modules`."""
        return ()

    # Collectives

    def enter(self, purpose: Purpose) -> Purpose | None:
        """The collectives of this thread now have that purpose. Returns what `leave` must be given."""
        outer, self._purposes[get_ident()] = self._purposes.get(get_ident()), purpose
        return outer

    def leave(self, _args: Any, outer: Purpose | None, _result: Any) -> None:
        self._purposes[get_ident()] = outer

    def purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        """What the collective that now begins is for, if it is the framework's own."""
        return self._purposes.get(get_ident())

    def bucket_begins(self, signature: Signature, arguments: Sequence[Any], where: str | None) -> Call | None:
        """A short path for an all-reduce that C++ code issues inside a backward pass, with no Python frame."""
        return None

    # Parameters

    def models(self) -> Iterable[torch.nn.Module]:
        """Those whose parameters the framework looks after."""
        return ()

    def shard_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """This rank's part of a parameter that the framework has sharded."""
        return None

    def model_ranks(self) -> int:
        """Over how many ranks it splits the computation of one batch."""
        return 1

    def replicas(self, step: int) -> Iterable[Replicas]:
        """After that step's update. Step -1 is before the first."""
        return ()

    # The course of a step

    def moving_on(self) -> None:
        """The rank does something other than a backward pass."""

    def backward_ended(self, roots: Any, where: str | None, counts: bool) -> bool:
        """Returns whether gradients were reduced. It `counts` unless an optimizer itself ran the pass."""
        return False

    def step_ended(self) -> int:
        """Returns how often one model's gradients were reduced in the step, where once would do."""
        return 0
