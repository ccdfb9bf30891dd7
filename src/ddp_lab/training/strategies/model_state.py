"""`model_state_mib`: what a rank really holds of weights, gradients and optimizer."""

from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.shards import local
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.wrapper import Wrapper


class ModelState(Hooks):
    """The gradients exist only before a step, and the optimizer's state only after the first."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._bytes = strategy, 0

    def gradients_ready(self, step: Step, loss_scale: float) -> None:
        self._bytes = self._bytes or held_bytes([self._strategy.own_weights(), *self._strategy.gradient_tensors()])

    def train_end(self, model: Wrapper) -> None:
        total = self._bytes + held_bytes(list(getattr(self._strategy.schedule.optimizer, "state", {}).values()))
        self._strategy.ctx.add_metrics(model_state_mib=round(total / 2**20, 4))


def held_bytes(tensors: Any) -> int:
    """The memory behind them, with its padding, and once where several share it."""
    sizes: dict[int, int] = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        storage = (tensor.coalesce().values() if tensor.is_sparse else local(tensor)).untyped_storage()
        sizes[id(tensor) if tensor.is_meta else storage.data_ptr()] = storage.nbytes()
        return tensor

    map_tensors(count, tensors)
    return sum(sizes.values())
