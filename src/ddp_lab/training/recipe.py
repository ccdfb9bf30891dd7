"""What a workload is. Its constructor's arguments are its config keys, under `workload.`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from ddp_lab.core.job import Job
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks


class Workload(ABC):
    """Anything that runs on every rank of a process group."""

    preload: ClassVar[tuple[str, ...]] = ("ddp_lab.launch.runner",)
    """Slow imports that the local launcher does once for a sweep, with those of the base classes.

    They must not touch CUDA or start threads.
    """

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise InvalidInput if this job makes no sense. Runs in the parent, before any rank starts."""

    def before_joining(self, files: RankFiles) -> None:  # noqa: B027
        """Internal: set the variables that a backend reads only once."""

    @abstractmethod
    def run(self, ctx: Context) -> None:
        """Do this rank's work. The process group exists, and the device is selected."""


class Program(Workload):
    """Internal: a workload that is a Python program of its own, and makes its process group itself."""

    @abstractmethod
    def arguments(self) -> list[str]:
        """What to start a fresh interpreter with on every rank."""

    def run(self, ctx: Context) -> None:
        raise TypeError("a Program is started in the runner's place")


def modules_to_preload(workload: type) -> tuple[str, ...]:
    if issubclass(workload, Program):
        return ()
    return tuple(module for base in reversed(workload.__mro__) for module in vars(base).get("preload", ()))


@dataclass(frozen=True)
class Batch:
    """One micro-batch of one rank."""

    data: Any
    """Tensors, alone or in tuples, lists and dictionaries. The loop moves them to the device."""
    samples: int
    loss_terms: int | None = None
    """How many terms the loss is the mean of, such as labelled tokens. By default, `samples`."""
    tokens: int | None = None
    padding_tokens: int | None = None
    shared_tokens: int | None = None
    """Those of `tokens` that cost no work, since another example's stand in for them."""
    flops: int | None = None
    """The operations that training on it needs, where `flops_per_token` is too simple, as with attention."""

    @property
    def weight(self) -> int:
        return self.samples if self.loss_terms is None else self.loss_terms


class TrainingWorkload(Workload):
    """A model, its data and its loss. DDP, accumulation, precision, timing and checks are the loop's."""

    preload: ClassVar[tuple[str, ...]] = ("torch._dynamo", "ddp_lab.training.session")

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

    def flops_per_token(self, model: torch.nn.Module) -> float | None:
        """The operations that training needs for each of a batch's `tokens`. With it, the summary gives TFLOP/s."""
        return None

    def fills_buckets(self) -> bool:
        """Internal: whether the only backward pass of an update writes its gradients straight into DDP's buckets."""
        return False

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        """Internal: what a built-in workload attaches to the loop."""
        return ()

    def run(self, ctx: Context) -> None:
        from ddp_lab.training.session import train

        train(self, ctx)
