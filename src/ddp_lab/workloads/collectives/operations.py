"""Each collective as a trial: its buffers, its call and its right result. Sizes and factors are nccl-tests'."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_lab.workloads.collectives.patterns import Patterns

_REDOPS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
SHARED_AMONG_RANKS = ("all_gather", "reduce_scatter", "all_to_all")  # their size is the whole, their count one share
REDUCING = ("all_reduce", "reduce_scatter")


def bus_factor(op: str, ranks: int) -> float:
    """From the size over the time to what the busiest link carries, which can be held against the hardware."""
    if op == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if op in SHARED_AMONG_RANKS else 1.0


@dataclass(frozen=True)
class Trial:
    call: Callable[[], object]
    output: Tensor
    reset: Callable[[], object]  # puts the output as it must be before a call
    expected: Callable[[], Tensor]

    def count_wrong(self) -> int:
        """Of this rank's elements, in one more call."""
        self.reset()
        self.call()
        return int((self.output != self.expected()).count_nonzero())


@dataclass(frozen=True)
class Operations:
    patterns: Patterns
    rank: int
    redop: str = "sum"
    root: int = 0

    def all_reduce(self, count: int) -> Trial:
        patterns, op, data = self.patterns, _REDOPS[self.redop], self._zeros(count)  # zeros never overflow
        return Trial(
            lambda: dist.all_reduce(data, op),
            data,
            lambda: data.copy_(patterns.term(self.redop, self.rank, count)),
            lambda: patterns.reduced(self.redop, 0, count),
        )

    def all_gather(self, count: int) -> Trial:
        mine, whole = self.patterns.message(self.rank, 0, count), self._zeros(count * self.patterns.world_size)
        gather = _newest("all_gather_single", "all_gather_into_tensor")
        return Trial(lambda: gather(whole, mine), whole, whole.zero_, lambda: self._from_all(0, count))

    def reduce_scatter(self, count: int) -> Trial:
        patterns, op, mine = self.patterns, _REDOPS[self.redop], self._zeros(count)
        whole = patterns.term(self.redop, self.rank, count * patterns.world_size)
        scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")
        return Trial(
            lambda: scatter(mine, whole, op),
            mine,
            mine.zero_,
            lambda: patterns.reduced(self.redop, self.rank * count, count),
        )

    def all_to_all(self, count: int) -> Trial:
        outgoing = torch.cat([self.patterns.message(self.rank, to, count) for to in range(self.patterns.world_size)])
        incoming = torch.zeros_like(outgoing)
        return Trial(
            lambda: dist.all_to_all_single(incoming, outgoing),
            incoming,
            incoming.zero_,
            lambda: self._from_all(self.rank, count),
        )

    def broadcast(self, count: int) -> Trial:
        data = self._zeros(count)
        return Trial(
            lambda: dist.broadcast(data, self.root),
            data,
            lambda: data.copy_(self.patterns.message(self.root, 0, count)) if self.rank == self.root else data.zero_(),
            lambda: self.patterns.message(self.root, 0, count),
        )

    def send_recv(self, count: int) -> Trial:
        """Round the ring."""
        ranks = self.patterns.world_size
        return self.swap(count, target=(self.rank + 1) % ranks, source=(self.rank - 1) % ranks)

    def swap(self, count: int, target: int, source: int) -> Trial:
        outgoing, incoming = self.patterns.message(self.rank, target, count), self._zeros(count)
        both = [dist.P2POp(dist.irecv, incoming, source), dist.P2POp(dist.isend, outgoing, target)]
        return Trial(
            lambda: [work.wait() for work in dist.batch_isend_irecv(both)],
            incoming,
            incoming.zero_,
            lambda: self.patterns.message(source, self.rank, count),
        )

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=self.patterns.dtype, device=self.patterns.device)

    def _from_all(self, target: int, count: int) -> Tensor:
        return torch.cat([self.patterns.message(source, target, count) for source in range(self.patterns.world_size)])


def can_send(device: torch.device) -> bool:
    """gloo would take a GPU's address for the host's, and crash."""
    return device.type == "cpu" or dist.get_backend() != "gloo"


def _newest(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)
