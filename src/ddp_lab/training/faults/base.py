"""What a fault is. Its `expect` is read only by the drill's scoring, never by the diagnosis."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, ClassVar

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, locate
from ddp_lab.core.runs.records import Firing
from ddp_lab.core.schema import MAX_RANKS, MAX_STEPS, setting
from ddp_lab.core.step import Step
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.workload import TrainingWorkload

if TYPE_CHECKING:
    from ddp_lab.training.context import Context


class NoFault:
    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        return ()


@dataclass(kw_only=True)
class Fault(Hooks):
    """Listens to the training loop on every rank, and strikes on one."""

    expect: str = setting(MISSING, "The kind of finding that passes the drill, or `survived`.")
    rank: int = setting(1, "The rank that it strikes.", at_least=0, at_most=MAX_RANKS)
    step: int = setting(
        2, "The update at which it strikes, from 0 with the warm-up included.", at_least=0, at_most=MAX_STEPS
    )

    expect_cause: str | None = setting(None, "The cause that this finding must give.")

    needs_peers: ClassVar[bool] = True
    lasting: ClassVar[bool] = False  # it strikes at every later step too

    def check(self, job: Job) -> None:
        name = f"fault={job.fault.name}"
        if not issubclass(locate(job.workload.target, "workload"), TrainingWorkload):
            raise InvalidInput(
                f"{name} needs the lab's training loop, which workload={job.workload.name} does not use."
            )
        if self.needs_peers and job.world_size == 1:
            raise InvalidInput(f"{name} shows only between ranks, but world_size=1. Use 2 or more.")
        if self.rank >= job.world_size:
            raise InvalidInput(
                f"fault.rank={self.rank} does not exist in world_size={job.world_size}. Use 0 to {job.world_size - 1}."
            )
        if self.step >= job.total_steps:
            raise InvalidInput(
                f"fault.step={self.step} is never reached. Use 0 to {job.total_steps - 1}, or more steps."
            )

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        self.ctx, self._has_fired = ctx, False
        # After a restart it has struck already, and to strike again would only use up the restarts.
        self._is_spent = ctx.files.read(Firing) is not None
        return [self]

    def is_due(self, step: Step) -> bool:
        return step.index == self.step or (self.lasting and step.index > self.step)

    def strikes(self, step: Step) -> bool:
        """Whether to strike now on this rank. If so, that is on record before it happens."""
        if self.ctx.rank != self.rank or self._is_spent or not self.is_due(step):
            return False
        if not self._has_fired:
            self._has_fired = True
            self.ctx.files.write(Firing(time.time(), step.index))
        return True
