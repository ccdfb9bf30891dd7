"""A model with next to no arithmetic, whose gradients become ready one by one and have a closed form."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.torch_private import cuda_sleep


def slopes(count: int, step: int) -> torch.Tensor:
    """A gradient for each parameter, unlike its neighbours' and the last step's: a stale or misplaced one shows."""
    return (1 + (torch.arange(count) + step) % 7) / 64


@dataclass(frozen=True)
class Delay:
    seconds: float = 0.0
    cycles: int = 0

    @classmethod
    def on(cls, device: torch.device, milliseconds: float, cycles: int) -> "Delay":
        if device.type != "cuda":
            return cls(seconds=milliseconds / 1e3)
        return cls(cycles=round(milliseconds * _cycles_per_ms(device)) if milliseconds else cycles)

    def __call__(self) -> None:
        if self.cycles:
            cuda_sleep(self.cycles)
        elif self.seconds:
            time.sleep(self.seconds)


def _cycles_per_ms(device: torch.device) -> float:
    """The best of several tries, since the clock is slow at first and other ranks may share the GPU."""
    cycles, fastest_ms = 1_000_000, math.inf
    for _ in range(50):
        start = Instant(device)
        cuda_sleep(cycles)
        fastest_ms = min(fastest_ms, Instant(device).ms_since(start))
    return cycles / fastest_ms


class _Link(torch.autograd.Function):
    """total + slope * sum(weight). Its backward cannot run before that of the link after it."""

    @staticmethod
    def forward(ctx: Any, total: torch.Tensor, weight: torch.Tensor, slope: torch.Tensor, delay: Delay) -> torch.Tensor:
        ctx.slope, ctx.delay, ctx.shape, ctx.dtype = slope, delay, weight.shape, weight.dtype
        return total + slope.float() * weight.sum(dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        ctx.delay()
        return incoming, (incoming * ctx.slope).to(ctx.dtype).expand(ctx.shape).contiguous(), None, None


class Chain(torch.nn.Module):
    def __init__(
        self,
        count: int,
        elements: int,
        delay: Delay,
        add_unused: bool,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        columns = math.gcd(elements, 1024)  # matrices, since PowerSGD leaves vectors alone

        def weight() -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.zeros(elements // columns, columns, device=device, dtype=dtype))

        self.weights = torch.nn.ParameterList(weight() for _ in range(count))
        self.unused = weight() if add_unused else None
        self.delay = delay

    def forward(self, slopes: torch.Tensor) -> torch.Tensor:  # [count] -> []
        total = torch.zeros((), device=slopes.device)
        for weight, slope in zip(self.weights, slopes, strict=True):
            total = _Link.apply(total, weight, slope, self.delay)
        return total
