"""The seam between the loop and the parallelism."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.step import Step
from ddp_lab.training.blocks import checkpoint_activations
from ddp_lab.training.context import Context
from ddp_lab.training.gradient_norm import GradientNorm
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.schedule import Schedule
from ddp_lab.training.shards import local
from ddp_lab.training.strategies import transfer
from ddp_lab.training.strategies.transfer import State
from ddp_lab.training.wrapper import Wrapper

Tensors = dict[str, torch.Tensor]


class Strategy(ABC):
    """Its constructor refuses what cannot run, before a model that is slow to load. Then `prepare` builds the model.

    The loop calls the methods of an update in the order in which they stand here. Their defaults suit any strategy
    that leaves the backward pass to autograd, and the step to the workload's optimizer.
    """

    model: Wrapper
    schedule: Schedule
    was_whole = True  # each rank held all weights when the model was built, so one could compute with them alone
    input_dtype: torch.dtype | None = None  # where the passes run on a 16-bit copy of the weights
    shard_group: dist.ProcessGroup | None = None  # the ranks that hold one gradient between them

    writes_shards: ClassVar[bool] = False  # each rank writes its own part of a checkpoint
    shaping_keys: ClassVar[tuple[str, ...]] = ()  # the job's keys by which it changes the losses, if only in a last bit
    rehearsed_updates: ClassVar[int] = 0  # whose passes it must see before a resumed job goes on bit for bit

    def __init__(self, ctx: Context, numerics: Numerics, clock: StepClock) -> None:
        self.ctx, self.numerics, self.clock = ctx, numerics, clock
        self.scaler = torch.amp.GradScaler(ctx.device.type, enabled=ctx.precision.loss_scaling)
        self.sum_dtype = ctx.dtype  # in which it adds up gradients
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

    # For the checks and the metrics.

    def own_weights(self) -> Tensors:
        """This rank's part of each parameter."""
        return {name: local(parameter) for name, parameter in self.model.module.named_parameters()}

    def gradient_tensors(self) -> Iterator[Any]:
        """What holds this rank's part of the gradient just before the step, as tensors in any containers."""
        return (parameter.grad for parameter in self._parameters)

    def whole_weights(self) -> Tensors:
        """A collective whose result counts on rank 0: the weights, in the dtype that the passes use."""
        return self.own_weights()

    def whole_gradients(self) -> Tensors:
        """The same for the reduced and unscaled gradient."""
        parameters = self.model.module.named_parameters() if self.ctx.rank == 0 else ()
        return {name: p.grad.to_dense() for name, p in parameters if p.grad is not None}

    def plain_copy(self) -> torch.nn.Module:
        """A copy of the workload's model that communicates with no rank, and whose parameters are empty."""
        return hollow_copy(self.model.module)

    # Checkpoints.

    def state_dict(self) -> State:
        """The model's and the optimizer's. Of a tensor that goes into the shards it has only the outline."""
        state = {"model": self.model.module.state_dict(), "optimizer": self.schedule.optimizer.state_dict()}
        return transfer.without_shards(state)

    def save_shards(self, folder: Path) -> None:  # noqa: B027
        """A collective. Raises OSError, or a PicklingError with the classes that could not be loaded safely."""

    def load_state_dict(self, outlines: State, saved: State | None, shards: Path) -> None:
        """A collective. Rank 0 has what was `saved`, and every rank the same with outlines for its large tensors."""
        transfer.load(self.model.module, self.schedule.optimizer, outlines, saved, shards, self.ctx.device)

    def rank_state(self) -> dict[str, Any]:
        """What a checkpoint must hold of it for each rank, besides the model and the optimizer."""
        return {}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass

    def keys_to_keep(self, saved_config: Mapping[str, Any]) -> dict[str, str]:
        """The keys that must be as in the job that saved a checkpoint, each with the reason."""
        return {"strategy": "only DeepSpeed reads its partitions"} if saved_config["strategy"] == "deepspeed" else {}

    # For `prepare`.

    def _blocks(self, recipe: Recipe, module: torch.nn.Module) -> list[torch.nn.Module]:
        """The workload's blocks, with activation checkpointing if the job asks for it."""
        blocks, name = list(recipe.blocks_of(module)), f"workload={self.ctx.job.workload.name}"
        if not set(blocks) <= set(module.modules()):
            raise InvalidInput(f"blocks_of() of {name} must return modules of the model that it is given.")
        if self.ctx.job.activation_checkpointing:
            if not blocks:
                raise InvalidInput(
                    f"activation_checkpointing=true needs blocks. Let blocks_of() of {name} return some."
                )
            checkpoint_activations(module, blocks)
        return blocks

    def _adopt(self, recipe: Recipe, module: torch.nn.Module) -> None:
        """Has the optimizer built, and notes which parameters it trains, before anything can flatten them."""
        self.schedule = Schedule.of(recipe.build_optimizer(self.ctx, module), self.ctx)
        names, groups = {p: name for name, p in module.named_parameters()}, self.schedule.optimizer.param_groups
        self.parameter_groups = [[names.get(parameter) for parameter in group["params"]] for group in groups]

    def _measure(self, recipe: Recipe, module: torch.nn.Module) -> None:
        self.parameter_count = sum(parameter.numel() for parameter in module.parameters())
        self.weight_bytes = sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())
        self.flops_per_token = recipe.flops_per_token(module)

    @cached_property
    def _parameters(self) -> list[torch.nn.Parameter]:
        return list(self.model.parameters())  # each walk through a real model takes the host milliseconds

    @cached_property
    def _norm(self) -> GradientNorm:
        return GradientNorm(self._parameters, self.schedule.optimizer, self.clock, self.shard_group)


def hollow_copy(module: torch.nn.Module) -> torch.nn.Module:
    hollow = {id(p): torch.nn.Parameter(p.new_empty(0), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, hollow)
