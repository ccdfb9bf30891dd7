"""Inputs whose right result each rank can work out alone, and that is exact in every dtype at any world size."""

import functools

import torch
from torch import Tensor

_PERIOD = 65521  # a prime, so that no misplaced chunk lands on its own values
_TERMS = 6
# The values are drawn from 1 to `largest`, so that no result exceeds 127.
_REDUCTIONS = {  # largest, identity, reduction
    "sum": (21, 0, torch.sum),
    "prod": (2, 1, torch.prod),
    "min": (126, 127, torch.amin),
    "max": (127, 0, torch.amax),
}


class Patterns:
    def __init__(self, world_size: int, device: torch.device, dtype: torch.dtype) -> None:
        self.world_size, self.device, self.dtype = world_size, device, dtype

    def message(self, source: int, target: int, count: int) -> Tensor:
        """What one rank sends another. It holds no zero, so an untouched output is wrong."""
        return self._tiled(_drawn(127)[0], source * self.world_size + target, count)

    def term(self, redop: str, rank: int, count: int) -> Tensor:
        """A rank's input. To each element only a few ranks bring more than the identity, and they take turns."""
        largest, identity, _ = _REDUCTIONS[redop]
        turn = (rank - torch.arange(_PERIOD)) % self.world_size
        values = _drawn(largest).gather(0, turn.clamp(max=_TERMS - 1)[None])[0]
        return self._tiled(values.where(turn < _TERMS, identity), 0, count)

    def reduced(self, redop: str, start: int, count: int) -> Tensor:
        largest, _, reduce = _REDUCTIONS[redop]
        return self._tiled(reduce(_drawn(largest)[: self.world_size], 0), start, count)  # type: ignore[operator]

    def _tiled(self, period: Tensor, start: int, count: int) -> Tensor:
        first = period.roll(-start % _PERIOD)[:count].to(self.device, self.dtype)
        return first.repeat(-(-count // _PERIOD))[:count]


@functools.cache
def _drawn(largest: int) -> Tensor:
    return torch.randint(1, largest + 1, (_TERMS, _PERIOD), generator=torch.Generator().manual_seed(largest))
