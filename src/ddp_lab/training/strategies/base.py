"""The seam between the loop and the parallelism."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

import torch

from ddp_lab.core.step import Step
from ddp_lab.training.context import Context
from ddp_lab.training.gradient_norm import GradientNorm
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.schedule import Schedule
from ddp_lab.training.wrapper import Wrapper


class Strategy(ABC):
    """Its constructor refuses what cannot run, before a model that is slow to load. Then `prepare` builds the model.

    The loop calls the methods of an update in the order in which they stand here. Their defaults suit any strategy
    that leaves the backward pass to autograd, and the step to the workload's optimizer.
    """

    model: Wrapper
    schedule: Schedule

    shaping_keys: ClassVar[tuple[str, ...]] = ()  # the job's keys by which it changes the losses, if only in a last bit
    rehearsed_updates: ClassVar[int] = 0  # whose passes it must see before a resumed job goes on bit for bit

    def __init__(self, ctx: Context, numerics: Numerics, clock: StepClock) -> None:
        self.ctx, self.numerics, self.clock = ctx, numerics, clock
        self.scaler = torch.amp.GradScaler(ctx.device.type, enabled=ctx.precision.loss_scaling)
        self.divisor = ctx.world_size  # what it divides the sum of the ranks' gradients by

    @abstractmethod
    def prepare(self, recipe: Recipe) -> None:
        """A collective. Builds and wraps the model, and sets `model` and `schedule`."""

    @property
    @abstractmethod
    def replicas(self) -> list[int]:
        """The ranks that hold the same weights as this one, which is among them."""

    def listeners(self) -> Sequence[Hooks]:
        """What it measures of itself."""
        return ()

    # An update.

    @property
    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    @abstractmethod
    def micro_batch(self, step: Step, number: int) -> AbstractContextManager[object]:
        """Surrounds both passes of a micro-batch, counted from 1, and decides whether they reduce the gradients."""

    def backward(self, share: torch.Tensor) -> None:
        """`share` is this micro-batch's part of the loss, which is the sum of all parts on all ranks."""
        self.scaler.scale(share * self.divisor).backward()

    def unscale(self, loss_scale: float) -> None:
        if not self.scaler.is_enabled():
            return
        optimizer = self.schedule.optimizer
        self.scaler.unscale_(optimizer)
        # The scaler knows only the optimizer's parameters, but the gradient's norm is over all.
        unscaled = {p for group in optimizer.param_groups for p in group["params"]}
        for p in self._parameters:
            if p.grad is not None and p not in unscaled:
                p.grad.div_(loss_scale)

    def step(self) -> torch.Tensor:
        """Clips, updates and clears the gradients, and returns their norm from before. It restarts the paused clock."""
        with self._norm.around_update(self.ctx.job.max_grad_norm) as norm:
            self.scaler.step(self.schedule.optimizer)
        self.scaler.update()
        for parameter in self._parameters:
            parameter.grad = None
        return norm

    # Checkpoints.

    def rank_state(self) -> dict[str, Any]:
        """What a checkpoint must hold of it for each rank, besides the model and the optimizer."""
        return {}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass

    def keys_to_keep(self, saved_config: Mapping[str, Any]) -> dict[str, str]:
        """The keys that must be as in the job that saved a checkpoint, each with the reason."""
        return {}

    @cached_property
    def _parameters(self) -> list[torch.nn.Parameter]:
        return list(self.model.parameters())  # each walk through a real model takes the host milliseconds

    @cached_property
    def _norm(self) -> GradientNorm:
        return GradientNorm(self._parameters, self.schedule.optimizer, self.clock)
