"""Message sizes, and the line that their times lie on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.schema import MAX_MIB

MAX_BYTES = MAX_MIB * 2**20


def parse_size(value: int | str, key: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?", str(value).lower())
    size = float(match[1]) * 1024 ** " kmg".index(match[2] or " ") if match else 0
    if size < 1:
        raise InvalidInput(f"{key}={value} is no size. Use a number of bytes, or one such as 64K, 25M or 1G.")
    if size > MAX_BYTES:
        raise InvalidInput(f"{key}={value} is too large. Use {MAX_BYTES // 2**30}G or less.")
    return int(size)


def size_range(first: int, last: int, factor: int) -> list[int]:
    """It ends on `last`, also where the steps would miss it."""
    sizes = [first]
    while sizes[-1] < last:
        sizes.append(min(last, sizes[-1] * factor))
    return sizes


@dataclass(frozen=True)
class Line:
    """time = latency + size / bandwidth"""

    latency_us: float
    gbps: float


def fit_line(sizes: Sequence[int], times_us: Sequence[float]) -> Line | None:
    """Least squares of the relative error, or else the largest size alone would decide the latency too.

    None where time does not rise with size by enough to tell a bandwidth.
    """
    if len(set(sizes)) < 2:
        return None
    points = [(size, time, time**-2) for size, time in zip(sizes, times_us, strict=True)]
    total = sum(weight for _, _, weight in points)
    mean_size = sum(weight * size for size, _, weight in points) / total
    mean_time = sum(weight * time for _, time, weight in points) / total
    spread = sum(weight * (size - mean_size) ** 2 for size, _, weight in points)
    slope = sum(weight * (size - mean_size) * (time - mean_time) for size, time, weight in points) / spread
    latency = mean_time - slope * mean_size
    if latency < 0:  # the best line through the origin
        latency, slope = 0.0, sum(w * s * t for s, t, w in points) / sum(w * s * s for s, _, w in points)
    return Line(latency, 1e-3 / slope) if slope * max(sizes) > latency else None
