"""What the training loop asks of a workload."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from ddp_lab.training.batch import Batch
    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks


class Recipe(ABC):
    """A model, its data and its loss. Parallelism, accumulation, precision, timing and checks are the loop's."""

    @abstractmethod
    def build_model(self, ctx: Context) -> torch.nn.Module:
        """The model, on any device. All ranks have the same seed here."""

    @abstractmethod
    def build_optimizer(
        self, ctx: Context, model: torch.nn.Module
    ) -> Optimizer | tuple[Optimizer, LRScheduler] | LRScheduler:
        """The optimizer for `model`, which is now on its device and in its dtype, or `(optimizer, scheduler)`.

        The loop steps a scheduler after each update.
        """

    @abstractmethod
    def batches(self, ctx: Context) -> Iterable[Batch]:
        """This rank's micro-batches, at least `ctx.job.total_steps * ctx.job.grad_accum` of them."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        """Call `model` once on a batch's `data`, and return the mean of the batch's loss terms."""

    def evaluate(self, ctx: Context, model: torch.nn.Module) -> Mapping[str, Any]:
        """This rank's metrics by name, as numbers or tensors of one element. The run gets their mean over the ranks.

        All ranks call it after the last update and every `eval_every`, in evaluation mode and without gradients.
        """
        return {}

    def evaluates(self) -> bool:
        """Internal."""
        return type(self).evaluate is not Recipe.evaluate

    def prefetches(self) -> bool:
        """Whether a thread may take the next update's batches while this one runs. The first are never taken so.

        The host then also queues that update without waiting for a GPU to finish this one.
        Say yes only if iterating `batches` draws from no global random generator, calls no collective, does not read
        the model, and leaves earlier batches unchanged.
        """
        return False

    def compile_model(self, ctx: Context, model: torch.nn.Module) -> None:
        """What `compile=true` does to the model, in place. By default it is compiled as a whole."""
        from ddp_lab.distributed.torch_private import compile_in_place

        compile_in_place(model)

    def blocks_of(self, model: torch.nn.Module) -> Iterable[torch.nn.Module]:
        """The modules that FSDP gathers one at a time, and that activation checkpointing runs again.

        Every rank must call each of them equally often. By default they are the layers of transformers' models.
        """
        from ddp_lab.training.blocks import declared_blocks

        return declared_blocks(model)

    def build_on_meta(self, ctx: Context) -> tuple[torch.nn.Module, Iterable[tuple[str, torch.Tensor]]] | None:
        """For a model too large for one rank: the model on the meta device, and its values, to be taken one by one.

        They are each parameter's and buffer's name and whole tensor, the same on all ranks. Make them in a generator:
        if the model turns out small enough, `build_model` is called instead, and none is taken.
        """
        return None

    def flops_per_token(self, model: torch.nn.Module) -> float | None:
        """The operations that training needs for each of a batch's `tokens`. With it, the summary gives TFLOP/s."""
        return None

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        """Internal: what a built-in workload attaches to the loop."""
        return ()
