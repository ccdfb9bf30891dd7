"""Times the reduction of a bucket by its size, on a wrapper's own group and through its comm hook.

Every count and every decision here comes from times that the ranks have agreed on, so all issue the same collectives.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.runs.probes import Cost
from ddp_lab.distributed.instant import Instant
from ddp_lab.recorder.probe.gradients import dtype_name

_SMALLEST_BYTES, _LARGEST_BYTES = 2**10, 2**28
_SLOWEST_MS = 150  # beyond this, time grows in proportion to size
_MOST_IN_A_ROW = 24
_ROUNDS = 3
_indices = itertools.count(2**20)  # a hook keeps its state by the bucket's index, so these are far from DDP's


class ScratchBucket:
    """Stands in for a dist.GradBucket, which Python cannot make."""

    def __init__(self, buffer: torch.Tensor, tensor_elements: int) -> None:
        self._buffer, self._index = buffer, next(_indices)
        self._tensor_elements = tensor_elements

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return False

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[torch.Tensor]:
        pieces = self._buffer.split(self._tensor_elements)
        return [piece.view(math.gcd(len(piece), 2 ** (len(piece).bit_length() // 2)), -1) for piece in pieces]

    parameters = gradients


Reduce = Callable[[ScratchBucket], Any]  # returns something to wait() for


class Load:
    """Computation that stands in for a backward pass: matrix products, over more memory than a core caches."""

    def __init__(self, device: torch.device) -> None:
        width, count = (1024, 2) if device.type == "cuda" else (256, 32)
        self._matrices = itertools.cycle(torch.ones(count, width, width, device=device).unbind())
        self._result = torch.empty(width, width, device=device)

    def run(self, products: int) -> None:
        for _ in range(products):
            torch.mm(next(self._matrices), next(self._matrices), out=self._result)


@dataclass
class _Size:
    buckets: list[ScratchBucket]  # as many as one trial reduces
    gradients: torch.Tensor  # where one is copied back to
    products: int  # enough to hide one reduction


class Stopwatch:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, reduce: Reduce, trial_ms: float) -> None:
        self._group, self._device, self._reduce, self._trial_ms = group, device, reduce, trial_ms
        self._load = Load(device)
        self._slowest(lambda: self._load.run(16))
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        self._load.run(32)
        self.load_cores = (time.process_time() - cpu_s) / (time.perf_counter() - wall_s)
        self._product_ms = self._slowest(lambda: self._load.run(16)) / 16

    def costs(self, parameters: Sequence[torch.Tensor]) -> list[Cost]:
        """For buckets of these parameters, which have one dtype."""
        sizes = self._choose_sizes(parameters)
        # In rounds, so that a disturbance spoils one trial of a size and not all.
        rounds = [[self._trial(size) for size in sizes] for _ in range(_ROUNDS)]
        costs = []
        for size, trials in zip(sizes, zip(*rounds, strict=True), strict=True):
            buffer = size.buckets[0].buffer()
            times = (round(statistics.median(values), 5) for values in zip(*trials, strict=True))
            costs.append(Cost(dtype_name(buffer), buffer.nbytes, *times))
        return costs

    def _choose_sizes(self, parameters: Sequence[torch.Tensor]) -> list[_Size]:
        counts, itemsize = sorted(p.numel() for p in parameters), parameters[0].element_size()
        scratch = parameters[0].new_zeros(max(1, min(sum(counts), _LARGEST_BYTES // itemsize)))
        typical = next(
            n for n, below in zip(counts, itertools.accumulate(counts), strict=True) if 2 * below >= sum(counts)
        )
        # Quarters of the whole, down to the smallest bucket there can be; and one that is all latency.
        lengths = [len(scratch)]
        while lengths[-1] > max(counts[0], 2**16 // itemsize):
            lengths.append(lengths[-1] // 4)
        sizes = []
        for length in sorted({*lengths, min(len(scratch), _SMALLEST_BYTES // itemsize)}):
            room = min(len(scratch) // length, _MOST_IN_A_ROW)
            buckets = [ScratchBucket(scratch[i * length : (i + 1) * length], max(1, typical)) for i in range(room)]
            took_ms = self._slowest(lambda first=buckets[0]: self._reduce(first).wait())  # type: ignore[misc]
            if took_ms < _SLOWEST_MS * 4:  # a first call may have connections or buffers to set up
                took_ms = self._slowest(lambda first=buckets[0]: self._reduce(first).wait())  # type: ignore[misc]
            count = max(3, math.ceil(self._trial_ms / took_ms)) if took_ms < _SLOWEST_MS else 1
            sizes.append(
                _Size(buckets[:count], torch.zeros_like(scratch[:length]), math.ceil(1.25 * took_ms / self._product_ms))
            )
            if took_ms > _SLOWEST_MS and length * itemsize > 2**16:
                break
        self._slowest(lambda: None)
        return sizes

    def _trial(self, size: _Size) -> tuple[float, float, float, float, float]:
        """The times of a Cost, in its order."""
        buckets, issues_s = size.buckets, []

        def one_by_one() -> None:
            for bucket in buckets:
                began = time.perf_counter()
                pending = self._reduce(bucket)
                issues_s.append(time.perf_counter() - began)
                pending.wait()

        def overlapped(products: int) -> None:
            pending = []
            for bucket in buckets:
                pending.append(self._reduce(bucket))
                self._load.run(products)
            for one in pending:
                one.wait()

        alone = self._slowest(one_by_one)
        queued = self._slowest(lambda: overlapped(0)) if len(buckets) > 1 else alone
        computing = self._slowest(lambda: self._load.run(size.products * len(buckets)))
        drag = max(0.0, self._slowest(lambda: overlapped(size.products)) - computing)
        copy = self._slowest(lambda: [size.gradients.copy_(bucket.buffer()) for bucket in buckets])
        count = len(buckets)
        return statistics.median(issues_s) * 1e3, alone / count, queued / count, drag / count, copy / count

    def _slowest(self, action: Callable[[], object]) -> float:
        """How long it takes on the slowest rank. Agreeing on that also starts the next action together."""
        began = Instant(self._device)
        action()
        took_ms = torch.full((2,), Instant(self._device).ms_since(began), device=self._device)
        dist.all_reduce(took_ms, dist.ReduceOp.MAX, self._group)
        return max(1e-4, took_ms[0].item())
