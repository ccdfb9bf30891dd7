"""workload=vlm: a vision-language model on deliberately unequal images."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ddp_lab.training.batch import Batch
from ddp_lab.training.workload import TrainingWorkload
from ddp_lab.workloads.vlm.settings import VlmSettings

if TYPE_CHECKING:
    import torch

    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks


class Vlm(VlmSettings, TrainingWorkload):
    preload = ("ddp_lab.workloads.vlm.models", "ddp_lab.workloads.vlm.chunk_check", "ddp_lab.workloads.vlm.chunk_watch")

    def build_model(self, ctx: Context) -> torch.nn.Module:
        from ddp_lab.workloads.vlm.models import load_model
        from ddp_lab.workloads.vlm.share import prepare_share

        self._share = prepare_share(self, ctx)  # first, so that bad data is refused before a slow model loads
        return load_model(self, ctx)

    def build_on_meta(self, ctx: Context) -> tuple[torch.nn.Module, Iterable[tuple[str, torch.Tensor]]]:
        from ddp_lab.workloads.vlm.models import load_outline, stream_weights
        from ddp_lab.workloads.vlm.share import prepare_share

        def weights() -> Iterable[tuple[str, torch.Tensor]]:
            self._share = prepare_share(self, ctx)
            yield from stream_weights(self, ctx)

        return load_outline(self, ctx), weights()

    def blocks_of(self, model: Any) -> list[torch.nn.Module]:
        """The language model's layers alone, since a rank without images never calls the vision tower's."""
        in_decoder = set(model.vlm.get_decoder().modules())
        return [block for block in super().blocks_of(model) if block in in_decoder]

    def build_optimizer(self, ctx: Context, model: torch.nn.Module) -> torch.optim.Optimizer:
        from ddp_lab.training.optimizers import adamw

        # Unfused, a step on a GPU needs room for another copy of the weights.
        return adamw(model, self.learning_rate, ctx.dtype, fused=ctx.device.type == "cuda")

    def batches(self, ctx: Context) -> Iterable[Batch]:
        return itertools.repeat(self._share.batch)

    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:  # type: ignore[override]
        return model(*data)

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        from ddp_lab.training.metrics.compute_time import ComputeTime
        from ddp_lab.training.metrics.step_log import StepLog
        from ddp_lab.workloads.vlm.chunk_check import ChunkCheck
        from ddp_lab.workloads.vlm.chunk_watch import ChunkWatch

        watch = ChunkWatch(ctx, self._share.chunk_patches, trace=self.trace_chunks, sync=self.sync_each_chunk)
        return [ComputeTime(ctx.device), watch, StepLog(ctx, every=1), ChunkCheck(ctx, self._share)]
