"""One update, set aside so that a single process can compute its gradient again.

One large batch would be no reference for a model with dropout or BatchNorm. So each micro-batch is
replayed alone, with the random state that its rank had, on a copy of the model that no strategy has wrapped.
"""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddp_lab.distributed.randomness import RandomState, random_state, restore_random_state
from ddp_lab.distributed.torch_private import without_collectives
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy, Tensors
from ddp_lab.training.wrapper import Wrapper


@dataclass
class MicroStep:
    data: Any
    weight: int
    random_state: RandomState


@dataclass
class Reference:
    gradients: Tensors  # of the global mean loss
    spreads: dict[str, float]  # for each parameter, the root of the summed squared norms of its gradient's parts
    drew_randomly: bool


class Shelf:
    """Tensors in a nameless file, so that keeping them does not show in the job's memory."""

    def __init__(self, tensors: Tensors) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        torch.save(tensors, self._file)

    def take(self, device: torch.device) -> Tensors:
        with self._file:
            self._file.seek(0)
            return torch.load(self._file, map_location=device, weights_only=True)


class Snapshot:
    """The workload and its model as they are before an update."""

    def __init__(self, workload: Recipe, module: torch.nn.Module, weights: Tensors) -> None:
        """`module` is a copy with empty parameters."""
        self._workload, self._module, self._weights = copy.copy(workload), module, Shelf(weights)

    def replay(self, ranks: Sequence[Sequence[MicroStep]], strategy: Strategy, magnitude: float) -> Reference:
        """`magnitude` is what the ranks multiplied their losses by. With the same, 16-bit gradients round alike."""
        ctx, numerics = strategy.ctx, strategy.numerics
        parameters = dict(self._module.named_parameters())
        for name, weight in self._weights.take(ctx.device).items():
            parameters[name].data = weight
        total = {name: torch.zeros_like(p, dtype=_wide(p)) for name, p in parameters.items() if p.requires_grad}
        squares, drew_randomly = dict.fromkeys(total, 0.0), False
        terms = max(1, sum(micro_step.weight for micro_steps in ranks for micro_step in micro_steps))
        for micro_steps in ranks:
            # Each rank began with the same buffers and counters, and changed its own.
            workload = copy.copy(self._workload)
            model = Wrapper(copy.deepcopy(self._module, {id(p): p for p in parameters.values()}), strategy.input_dtype)
            for micro_step in micro_steps:
                model.zero_grad()
                restore_random_state(micro_step.random_state, ctx.device)
                with without_collectives():  # the other ranks would never join one
                    with numerics.autocast():
                        mean = workload.loss(model, numerics.place(micro_step.data))
                    (mean.float() * (micro_step.weight / terms * magnitude)).backward()
                torch_states = zip(micro_step.random_state[2:], random_state(ctx.device)[2:], strict=True)
                drew_randomly |= any(old is not None and not old.equal(new) for old, new in torch_states)
                for name, gradient in gradients_of(model.module).items():
                    total[name].add_(gradient, alpha=1 / magnitude)
                    squares[name] += (norm(gradient) / magnitude) ** 2
        return Reference(total, {name: square**0.5 for name, square in squares.items()}, drew_randomly)


def gradients_of(model: torch.nn.Module) -> Tensors:
    return {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=_wide(tensor)))


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
