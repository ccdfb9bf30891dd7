"""workload=sft under the lab's loop, taking turns with a bare loop around the very same step.

Two processes that run the same code differ by more than the two loops do, so both run in one.
"""

import time
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab import Context
from ddp_lab.core.step import Step
from ddp_lab.recorder import patches
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.numerics import Numerics
from ddp_lab.workloads.sft import Sft

STEPS_A_TURN = 10


class TakingTurns(Sft):
    def build_optimizer(self, ctx: Context, model: torch.nn.Module) -> torch.optim.Optimizer:
        self.optimizer = super().build_optimizer(ctx, model)
        return self.optimizer

    def hooks(self, ctx: Context) -> list[Hooks]:
        return [*super().hooks(ctx), _Turns(self, ctx)]


class _Turns(Hooks):
    """Adds `lab_s` and `bare_s`, by the wall clock: all that the lab does between its steps is in the first."""

    def __init__(self, workload: TakingTurns, ctx: Context) -> None:
        self._workload, self._ctx, self._numerics = workload, ctx, Numerics(ctx)
        self._batches: list[Any] = []
        self._lab_s = self._bare_s = 0.0

    def train_begin(self, model: torch.nn.Module) -> None:
        self._model = model

    def forward_begin(self, step: Step, batch: Any) -> None:
        if step.measured is not None:
            self._batches.append(batch.data)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        job = self._ctx.job
        if step.index + 1 == job.warmup_steps:
            self._began = self._now()
        elif len(self._batches) == STEPS_A_TURN or step.index + 1 == job.total_steps:
            self._lab_s += self._now() - self._began
            with patches.removed():
                self._began = self._now()
                self._bare_loop()
                self._bare_s += self._now() - self._began
            self._began, self._batches = self._now(), []

    def train_end(self, model: torch.nn.Module) -> None:
        self._ctx.add_metrics(lab_s=self._lab_s, bare_s=self._bare_s)

    def _bare_loop(self) -> None:
        """Its batches are on the device already, and it never looks at a loss or a gradient."""
        for data in self._batches:
            with self._numerics.autocast():
                loss = self._workload.loss(self._model, data)
            loss.backward()
            self._workload.optimizer.step()
            self._workload.optimizer.zero_grad()

    def _now(self) -> float:
        dist.barrier()
        if self._ctx.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
