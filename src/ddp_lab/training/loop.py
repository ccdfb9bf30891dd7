"""The training loop of every training workload."""

from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.step import Step
from ddp_lab.training.context import Context
from ddp_lab.training.feed import Feed
from ddp_lab.training.gradient_norm import GradientNorm
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.metrics.lines import Figures, Lines, fetch
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.schedule import Schedule
from ddp_lab.training.workload import Batch, TrainingWorkload

_SIZES = ("samples", "tokens", "padding_tokens", "shared_tokens", "flops")


@dataclass
class Loop:
    ctx: Context
    workload: TrainingWorkload
    model: DistributedDataParallel
    schedule: Schedule
    numerics: Numerics
    clock: StepClock
    hooks: AllHooks
    feed: Feed
    divisor: int  # what DDP divides the sum of the ranks' gradients by

    def __post_init__(self) -> None:
        self.optimizer = self.schedule.optimizer
        self._parameters = list(self.model.parameters())  # each walk through a real model takes the host milliseconds
        self._norm = GradientNorm(self._parameters, self.optimizer, self.clock)

    def run(self, first_step: int = 0) -> None:
        job = self.ctx.job
        self.hooks.emit(Hooks.train_begin, self.model)
        # A fault is to strike at its own step, so in a drill the one before must be over on the device too.
        ahead = self.ctx.device.type == "cuda" and self.workload.prefetches() and job.fault.name == "none"
        with closing(Lines(self.ctx, self.hooks, ahead=ahead)) as lines:
            for index in range(first_step, job.total_steps):
                step = Step(index, index - job.warmup_steps if index >= job.warmup_steps else None)
                self.hooks.emit(Hooks.step_begin, step)
                lines.end_step(step, *self._update(step))
            lines.catch_up()
        self.hooks.emit(Hooks.train_end, self.model)

    def rehearse(self, step: Step, batches: list[Batch]) -> None:
        """An update's passes as DDP sees them, with no update and no listener."""
        for number, batch in enumerate(batches, start=1):
            with nullcontext() if self._reduces(step, number) else self.model.no_sync():
                with self.numerics.autocast():
                    mean = self._loss(batch)
                mean.backward()
        self.model.zero_grad()

    def _update(self, step: Step) -> tuple[dict[str, Any], Figures]:
        """From the clock's start to its stop, nothing here makes the host wait for a GPU."""
        ctx, job, clock, scaler = self.ctx, self.ctx.job, self.clock, self.numerics.scaler
        loss_scale = scaler.get_scale()

        clock.start("input")
        batches = [self.hooks.thread(Hooks.batch_loaded, step, batch) for batch in self.feed.take(step)]

        # The loss is the mean over the terms of all ranks and micro-batches. Their count travels
        # while the first forward pass runs.
        clock.enter("forward")
        terms = torch.full((), sum(batch.weight for batch in batches), dtype=torch.int64, device=ctx.device)
        counting = dist.all_reduce(terms, async_op=True)
        loss = torch.zeros((), device=ctx.device)
        for number, batch in enumerate(batches, start=1):
            clock.enter("forward")
            self.hooks.emit(Hooks.forward_begin, step, batch)
            # DDP decides in the forward pass whether the backward pass reduces.
            with nullcontext() if self._reduces(step, number) else self.model.no_sync():
                with self.numerics.autocast():
                    mean = self._loss(batch)
                mean = self.hooks.thread(Hooks.loss_computed, step, mean)
                counting.wait()
                share = mean.float() * (batch.weight / terms.clamp(min=1))
                clock.enter("backward")
                self.feed.prepare_after(step)  # only now, since the backward pass leaves the GIL free
                scaler.scale(share * self.divisor).backward()
            loss += share.detach()

        clock.enter("optimizer")
        self.numerics.unscale(self.model, self.optimizer, loss_scale)
        clock.pause()
        self.hooks.emit(Hooks.gradients_ready, step, loss_scale)
        with self._norm.around_update(job.max_grad_norm) as grad_norm:
            scaler.step(self.optimizer)
        scaler.update()
        for parameter in self._parameters:
            parameter.grad = None
        times = clock.stop()

        dist.all_reduce(loss)
        values = fetch(ctx.device, loss=loss, grad_norm=grad_norm)
        metrics: dict[str, Any] = {"step": step.index, "warmup": step.measured is None, **_sizes(batches)}
        if scaler.is_enabled():
            metrics |= {"loss_scale": loss_scale, "skipped": scaler.get_scale() < loss_scale}
        if self.schedule.scheduler is not None:
            metrics["learning_rate"] = self.schedule.rates[0]
        if not metrics.get("skipped"):
            self.schedule.step()
        return metrics, lambda: values() | times()

    def _loss(self, batch: Batch) -> torch.Tensor:
        loss = self.workload.loss(self.model, batch.data)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise InvalidInput(
                f"loss() of workload={self.ctx.job.workload.name} returned {found}. Return the mean, as a tensor."
            )
        return loss.reshape(())

    def _reduces(self, step: Step, micro_step: int) -> bool:
        job = self.ctx.job
        # Under static_graph, torch fails an internal assertion if the very first backward does not reduce.
        learning_graph = bool(job.static_graph) and step.index == 0
        return micro_step == job.grad_accum or not job.no_sync or learning_graph


def _sizes(batches: list[Batch]) -> dict[str, int]:
    names = [name for name in _SIZES if getattr(batches[0], name) is not None]
    return {name: sum(int(getattr(batch, name) or 0) for batch in batches) for name in names}
