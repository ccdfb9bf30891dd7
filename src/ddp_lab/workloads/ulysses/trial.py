"""The round trip that is checked, and the events at which a fault can interfere with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ddp_lab.training.hooks import Hooks

if TYPE_CHECKING:
    from torch import Tensor

    from ddp_lab.distributed.ulysses.all_to_all import Ulysses
    from ddp_lab.training.context import Context


@dataclass(frozen=True)
class Trial:
    """A round trip, and what must become of the fast path in it."""

    sequence: int
    fast_path: Literal["auto", "off"]
    outcome: Literal["all_armed", "rearms", "stays_disabled"]
    armed_at: int | None = None  # the sequence of a clean call that comes first


class TrialHooks(Hooks, ABC):
    @abstractmethod
    def trial_planned(self, trial: Trial) -> Trial:
        """Returns the trial to run."""

    @abstractmethod
    def around_construction(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def around_exchange(self, ulysses: Ulysses, tensor: Tensor) -> AbstractContextManager[Tensor]:
        """Surrounds each way of the round trip, and gives the tensor to send."""


def trial_hooks(ctx: Context) -> list[TrialHooks]:
    return [hooks for hooks in ctx.hooks if isinstance(hooks, TrialHooks)]
