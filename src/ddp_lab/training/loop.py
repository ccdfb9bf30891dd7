"""The training loop of every training workload."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.step import Step
from ddp_lab.training.batch import Batch
from ddp_lab.training.context import Context
from ddp_lab.training.feed import Feed
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.metrics.lines import Figures, Lines, fetch
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy

_SIZES = ("samples", "tokens", "padding_tokens", "shared_tokens", "flops")


@dataclass
class Loop:
    ctx: Context
    workload: Recipe
    strategy: Strategy
    hooks: AllHooks
    feed: Feed

    def run(self, first_step: int = 0) -> None:
        job = self.ctx.job
        self.hooks.emit(Hooks.train_begin, self.strategy.model)
        # A fault is to strike at its own step, so in a drill the one before must be over on the device too.
        ahead = self.ctx.device.type == "cuda" and self.workload.prefetches() and job.fault.name == "none"
        with closing(Lines(self.ctx, self.hooks, ahead=ahead)) as lines:
            for index in range(first_step, job.total_steps):
                step = Step(index, index - job.warmup_steps if index >= job.warmup_steps else None)
                self.hooks.emit(Hooks.step_begin, step)
                lines.end_step(step, *self._update(step))
            lines.catch_up()
        self.hooks.emit(Hooks.train_end, self.strategy.model)

    def rehearse(self, step: Step, batches: list[Batch]) -> None:
        """An update's passes, with no update and no listener."""
        for number, batch in enumerate(batches, start=1):
            with self.strategy.micro_batch(step, number):
                self._loss(batch).backward()
        self.strategy.model.zero_grad()

    def _update(self, step: Step) -> tuple[dict[str, Any], Figures]:
        """From the clock's start to its stop, nothing here makes the host wait for a GPU."""
        ctx, strategy, clock = self.ctx, self.strategy, self.strategy.clock
        loss_scale = strategy.loss_scale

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
            with strategy.micro_batch(step, number):
                mean = self.hooks.thread(Hooks.loss_computed, step, self._loss(batch))
                counting.wait()
                share = mean.float() * (batch.weight / terms.clamp(min=1))
                clock.enter("backward")
                self.feed.prepare_after(step)  # only now, since the backward pass leaves the GIL free
                strategy.backward(share)
            loss += share.detach()

        clock.enter("optimizer")
        strategy.unscale(loss_scale)
        clock.pause()
        self.hooks.emit(Hooks.gradients_ready, step, loss_scale)
        grad_norm = strategy.step()
        times = clock.stop()

        dist.all_reduce(loss)
        values = fetch(ctx.device, loss=loss, grad_norm=grad_norm)
        metrics: dict[str, Any] = {"step": step.index, "warmup": step.measured is None, **_sizes(batches)}
        if ctx.precision.loss_scaling:
            metrics |= {"loss_scale": loss_scale, "skipped": strategy.loss_scale < loss_scale}
        if strategy.schedule.scheduler is not None:
            metrics["learning_rate"] = strategy.schedule.rates[0]
        if not metrics.get("skipped"):
            strategy.schedule.step()
        return metrics, lambda: values() | times()

    def _loss(self, batch: Batch) -> torch.Tensor:
        with self.strategy.numerics.autocast():
            loss = self.workload.loss(self.strategy.model, batch.data)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise InvalidInput(
                f"loss() of workload={self.ctx.job.workload.name} returned {found}. Return the mean, as a tensor."
            )
        return loss.reshape(())


def _sizes(batches: list[Batch]) -> dict[str, int]:
    names = [name for name in _SIZES if getattr(batches[0], name) is not None]
    return {name: sum(int(getattr(batch, name) or 0) for batch in batches) for name in names}
