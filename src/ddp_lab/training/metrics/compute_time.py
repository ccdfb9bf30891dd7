"""Adds `compute_ms` to each step's line: this rank's own forward and backward work.

`backward_ms` cannot tell ranks apart, since DDP makes the quick ones wait inside their backward pass.
"""

from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.torch_private import after_backward
from ddp_lab.training.batch import Batch
from ddp_lab.training.hooks import Hooks


class ComputeTime(Hooks):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: list[tuple[Instant, Instant]] = []

    def forward_begin(self, step: Step, batch: Batch) -> None:
        self._began = Instant(self._device)

    def loss_computed(self, step: Step, loss: torch.Tensor) -> torch.Tensor:
        # DDP waits for its reductions in a callback too, which it queues with its last bucket: after this one.
        if loss.requires_grad:
            loss.register_hook(lambda _gradient: after_backward(self._computed))
        return loss

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        spans, self._spans = self._spans, []
        metrics["compute_ms"] = round(sum(end.ms_since(begin) for begin, end in spans), 4)

    def _computed(self) -> None:
        self._spans.append((self._began, Instant(self._device)))
