"""The cost of a bucket of any size: between the measured sizes, and projected to another cluster."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.core.runs.probes import Cost

_TIMES = ("issue_ms", "alone_ms", "queued_ms", "drag_ms", "copy_ms")


@dataclass(frozen=True)
class Network:
    costs: Sequence[Cost]  # rising in size within each dtype
    world_size: int
    backend: str
    wire_bytes: int | None  # of an element as it travels; 0 for as it is, None for unknown

    def cost(self, dtype: str, size: int) -> Cost:
        curve = [cost for cost in self.costs if cost.dtype == dtype]
        if not curve or size == 0:
            return Cost(dtype, size, 0.0, 0.0, 0.0, 0.0, 0.0)
        index = bisect.bisect_left(curve, size, key=lambda cost: cost.bytes)
        if index == 0:
            return dataclasses.replace(curve[0], bytes=size)
        below, above = curve[index - 1], curve[min(index, len(curve) - 1)]
        if index == len(curve):  # the fixed part stays, and the rest grows in proportion
            pairs = [(min(getattr(curve[0], name), getattr(above, name)), getattr(above, name)) for name in _TIMES]
            part = size / above.bytes
        else:
            pairs = [(getattr(below, name), getattr(above, name)) for name in _TIMES]
            part = (size - below.bytes) / (above.bytes - below.bytes)
        return Cost(dtype, size, *(low + (high - low) * part for low, high in pairs))

    @property
    def link_gbit_s(self) -> float | None:
        """The speed in each direction at which a ring would take as long as the largest measured bucket did."""
        if self.wire_bytes is None or not self.costs:
            return None
        largest = max(self.costs, key=lambda cost: cost.bytes)
        return self._sent_bits(largest, self.world_size) / largest.alone_ms / 1e6

    def scaled(self, factor: float, from_bytes: int = 0) -> "Network":
        costs = [
            Cost(cost.dtype, cost.bytes, *(getattr(cost, name) * factor for name in _TIMES))
            if cost.bytes >= from_bytes
            else cost
            for cost in self.costs
        ]
        return dataclasses.replace(self, costs=costs)

    def projected(self, world_size: int, link_gbit_s: float | None) -> "Network":
        """Latency grows with the hops, and the rest with the bytes that a rank sends in a ring."""
        hops = self._hops(world_size) / self._hops(self.world_size)
        volume = _ring_volume(world_size) / _ring_volume(self.world_size)
        costs = []
        for cost in self.costs:
            smallest = next(other for other in self.costs if other.dtype == cost.dtype)
            times = {"drag_ms": cost.drag_ms * volume}
            for name in ("alone_ms", "queued_ms"):
                latency = min(getattr(smallest, name), getattr(cost, name))
                transfer = (getattr(cost, name) - latency) * volume
                if link_gbit_s is not None:
                    transfer = self._sent_bits(cost, world_size) / link_gbit_s / 1e6
                times[name] = latency * hops + transfer
            costs.append(dataclasses.replace(cost, **times))  # type: ignore[arg-type]
        return dataclasses.replace(self, costs=costs, world_size=world_size)

    def _hops(self, world_size: int) -> float:
        return math.log2(world_size) if "nccl" in self.backend else world_size - 1  # NCCL has trees for that

    def _sent_bits(self, cost: Cost, world_size: int) -> float:
        itemsize = int("".join(filter(str.isdigit, cost.dtype.partition("_")[0])) or 8) / 8  # float32: 4
        return 8 * cost.bytes * _ring_volume(world_size) * (self.wire_bytes / itemsize if self.wire_bytes else 1)


def _ring_volume(world_size: int) -> float:
    return 2 * (world_size - 1) / world_size
