"""workload=mlp: a classifier that trains in milliseconds, with what makes gradients and resuming hard to get right."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddp_lab.core.schema import MAX_LEARNING_RATE, MAX_SIZE, setting
from ddp_lab.training.batch import Batch
from ddp_lab.training.workload import TrainingWorkload

if TYPE_CHECKING:
    import torch

    from ddp_lab.training.context import Context


@dataclass(frozen=True)
class Mlp(TrainingWorkload):
    width: int = setting(64, "The width of the inputs and of every layer.", at_least=2, at_most=2**16)
    dropout: float = setting(0.1, "The share of activations that is dropped.", at_least=0, at_most=1)
    add_unused: bool = setting(
        False, "Add a layer that no batch uses and, unless static_graph forbids it, one that only some batches use."
    )
    batch_size: int = setting(
        8, "The most rows in a micro-batch. Each has a random number of them.", at_least=1, at_most=MAX_SIZE
    )
    learning_rate: float = setting(3e-3, "For AdamW.", above=0, at_most=MAX_LEARNING_RATE)

    preload = ("ddp_lab.workloads.mlp.model", "ddp_lab.training.optimizers")

    def build_model(self, ctx: Context) -> torch.nn.Module:
        from ddp_lab.workloads.mlp.model import Classifier

        has_detour = self.add_unused and not ctx.job.static_graph
        return Classifier(self.width, self.dropout, has_unused=self.add_unused, has_detour=has_detour)

    def blocks_of(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        return [model.get_submodule("first"), model.get_submodule("shared")]

    def build_optimizer(self, ctx: Context, model: torch.nn.Module) -> torch.optim.Optimizer:
        from ddp_lab.training.optimizers import adamw

        return adamw(model, self.learning_rate, ctx.dtype)

    def batches(self, ctx: Context) -> Iterable[Batch]:
        from ddp_lab.workloads.mlp.model import random_batches

        return random_batches(self.width, self.batch_size, seed=ctx.job.seed * ctx.world_size + ctx.rank)

    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        import torch

        inputs, labels = data
        return torch.nn.functional.cross_entropy(model(inputs).float(), labels)
