"""Faults in what a rank computes or communicates."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.schema import MAX_SECONDS, MAX_SIZE, setting
from ddp_lab.core.step import Step
from ddp_lab.training.batch import Batch
from ddp_lab.training.faults.base import Fault

if TYPE_CHECKING:
    from torch import Tensor

    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks
    from ddp_lab.training.wrapper import Wrapper


class _InModel(Fault):
    def train_begin(self, model: Wrapper) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]


class SkipBackward(_InModel):
    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        if ctx.job.strategy.build().owns_backward:
            raise Unsupported(
                f"Under strategy={ctx.job.strategy.name} a skipped backward pass makes the engine raise on "
                f"that rank, so fault={ctx.job.fault.name} would be no more than fault=exception."
            )
        return super().hooks(ctx)

    def loss_computed(self, step: Step, loss: Tensor) -> Tensor:
        if not self.strikes(step):
            return loss
        if self.ctx.precision.loss_scaling:  # the scaler insists on one gradient
            self.parameters[0].grad = self.parameters[0].detach() * 0
        return loss.detach().requires_grad_()


class CorruptWeights(_InModel):
    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        if not ctx.job.strategy.build().has_replicas(ctx.world_size, ctx.local_world_size):
            raise Unsupported(
                f"fault={ctx.job.fault.name} needs ranks that each update the same weights, and under this "
                f"strategy={ctx.job.strategy.name} only one rank updates each. Use strategy=ddp, or hsdp with replicas."
            )
        return super().hooks(ctx)

    def step_begin(self, step: Step) -> None:
        from ddp_lab.training.shards import local

        if self.strikes(step):
            weight = next(part for part in map(local, reversed(self.parameters)) if part.numel())
            weight[(0,) * weight.dim()] += 1


class Nan(Fault):
    needs_peers = False
    lasting = True  # a loss scaler would rightly skip a single one

    def loss_computed(self, step: Step, loss: Tensor) -> Tensor:
        return loss * float("nan") if self.strikes(step) else loss


@dataclass(kw_only=True)
class WrongTensor(Fault):
    """All ranks add up eight float32 statistics, but one of them brings something else."""

    length: int = setting(8, "Of the faulty rank's tensor.", at_least=1, at_most=MAX_SIZE)
    dtype: str = setting("float32", "Of the faulty rank's tensor.")

    def step_begin(self, step: Step) -> None:
        import torch

        if self.is_due(step):
            length, dtype = (self.length, self.dtype) if self.strikes(step) else (8, "float32")
            torch.distributed.all_reduce(torch.ones(length, dtype=getattr(torch, dtype), device=self.ctx.device))


class DuplicateData(Fault):
    """The rank trains on its neighbour's batches. They travel through the store, which is no collective."""

    lasting = True
    _count = 0

    def batch_loaded(self, step: Step, batch: Batch) -> Batch:
        from ddp_lab.distributed.nested import map_tensors

        if not self.is_due(step):
            return batch
        self._count += 1
        ctx, key = self.ctx, f"duplicate/{self._count}"
        if ctx.rank == (self.rank - 1) % ctx.world_size:
            ctx.store.set(key, pickle.dumps(replace(batch, data=map_tensors(lambda t: t.cpu(), batch.data))))  # type: ignore[arg-type]
        elif self.strikes(step):
            batch = pickle.loads(ctx.store.get(key))
            ctx.store.delete_key(key)
            batch = replace(batch, data=map_tensors(lambda t: t.to(ctx.device), batch.data))
        return batch


@dataclass(kw_only=True)
class _Delay(Fault):
    delay_ms: float = setting(
        300, "Added to every micro-batch from fault.step on.", above=0, at_most=1000 * MAX_SECONDS
    )

    lasting = True

    def delay(self, step: Step) -> None:
        import torch

        if self.strikes(step):
            if self.ctx.device.type == "cuda":  # else the GPU would work off its queue meanwhile, and lose no time
                torch.cuda.current_stream(self.ctx.device).synchronize()
            time.sleep(self.delay_ms / 1e3)


class Slow(_Delay):
    def loss_computed(self, step: Step, loss: Tensor) -> Tensor:
        self.delay(step)
        return loss


class SlowInput(_Delay):
    def batch_loaded(self, step: Step, batch: Batch) -> Batch:
        self.delay(step)
        return batch
