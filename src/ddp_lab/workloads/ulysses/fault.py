"""fault=fast_path: one stage of the Ulysses fast path fails, on one rank alone.

The operation has no switch for this. Its real methods are replaced for the length of a call.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import MISSING, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, locate
from ddp_lab.core.runs.records import Firing
from ddp_lab.core.schema import MAX_RANKS, setting
from ddp_lab.training.hooks import Hooks
from ddp_lab.workloads.ulysses import UlyssesStudy
from ddp_lab.workloads.ulysses.trial import Trial, TrialHooks

if TYPE_CHECKING:
    from torch import Tensor

    from ddp_lab.distributed.ulysses.all_to_all import Ulysses
    from ddp_lab.training.context import Context

Stage = Literal[
    "capability",
    "configuration",
    "allocation",
    "post_registration",
    "post_dev_comm",
    "teardown",
    "capacity",
    "capture",
    "layout",
    "lifecycle",
]
OF_ONE_CALL = ("capacity", "capture", "layout")


@dataclass(kw_only=True)
class FastPathFault(TrialHooks):
    expect: Literal["survived"] = setting(MISSING, "What passes the drill.")
    stage: Stage = setting("allocation", "What fails.")
    rank: int = setting(1, "The rank that it strikes.", at_least=0, at_most=MAX_RANKS)
    rank_table: dict[str, dict[str, int]] = setting(
        {}, "Not read by the fault: a place for an experiment to look fault.rank up in."
    )

    def check(self, job: Job) -> None:
        name = f"fault={job.fault.name}"
        if not issubclass(locate(job.workload.target, "workload"), UlyssesStudy):
            raise InvalidInput(f"{name} needs workload=ulysses, but workload={job.workload.name}.")
        if job.workload.build().fast_path == "off":
            raise InvalidInput(f"{name} has nothing to strike with workload.fast_path=off. Use auto.")
        if job.world_size == 1:
            raise InvalidInput(f"{name} shows only between ranks, but world_size=1. Use 2 or more.")
        if self.rank >= job.world_size:
            raise InvalidInput(
                f"fault.rank={self.rank} does not exist in world_size={job.world_size}. Use 0 to {job.world_size - 1}."
            )

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        self._ctx, self._is_struck = ctx, ctx.rank == self.rank
        return [self]

    def trial_planned(self, trial: Trial) -> Trial:
        trial = replace(trial, outcome="rearms" if self.stage in OF_ONE_CALL else "stays_disabled")
        if self.stage in ("teardown", "lifecycle"):
            growth = 2 if self.stage == "teardown" else 1
            trial = replace(trial, armed_at=max(1, trial.sequence // 2), sequence=trial.sequence * growth)
        if self.stage == "configuration" and self._is_struck:
            self._fire()
            trial = replace(trial, fast_path="off")
        return trial

    def around_construction(self) -> AbstractContextManager[object]:
        return broken(self.stage, self._fire) if self._is_struck and self.stage == "capability" else nullcontext()

    def around_exchange(self, ulysses: Ulysses, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return sabotaged(self.stage, ulysses, tensor, self._fire) if self._is_struck else nullcontext(tensor)

    def _fire(self) -> None:
        self._ctx.files.write(Firing(time.time(), step=0))


@contextmanager
def sabotaged(stage: Stage, ulysses: Ulysses, tensor: Tensor, fire: Callable[[], None]) -> Iterator[Tensor]:
    """Surrounds one call, and gives its input. `fire` is called only if the fault really takes effect."""
    trap: AbstractContextManager[object] = broken(stage, fire)
    if stage == "layout":
        tensor = tensor.new_empty([*tensor.shape, 2])[..., 0].copy_(tensor)  # the same values, with gaps between
        fire()
    elif stage == "capacity":
        trap = _replaced(ulysses, "_max_window_bytes", tensor.nbytes - 1)
        fire()
    elif stage == "lifecycle" and ulysses.armed:
        ulysses._fast.window_bytes *= 4  # too large, so that trusting it would skip a regrowth that is due
        fire()
    with trap:
        yield tensor


def broken(stage: Stage, fire: Callable[[], None]) -> AbstractContextManager[object]:
    """Meanwhile, the method behind `stage` goes wrong in this process, if there is one."""
    from ddp_lab.distributed.ulysses.fast_path import FastPath
    from ddp_lab.distributed.ulysses.mesh import Mesh
    from ddp_lab.distributed.ulysses.window import Window

    def fail(*_: Any) -> None:
        fire()
        raise RuntimeError(f"injected at stage {stage}")

    def fail_after(method: Callable[..., object]) -> Callable[..., None]:
        return lambda *arguments: fail(method(*arguments))

    def pretend(*_: Any) -> bool:
        fire()
        return True

    replacements: dict[Stage, tuple[type, str, Callable[..., object]]] = {
        "capability": (FastPath, "check_capability", fail),
        "allocation": (Window, "allocate", fail),
        "post_registration": (Window, "register", fail_after(Window.register)),
        "post_dev_comm": (Mesh, "answer", fail_after(Mesh.answer)),
        "teardown": (Window, "dispose", fail),
        "capture": (FastPath, "is_capturing", pretend),
    }
    return _replaced(*replacements[stage]) if stage in replacements else nullcontext()


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
