"""DDP's bucketing rule."""

import math
from collections.abc import Iterable, Sequence

from ddp_lab.core.runs.probes import Gradient, Model

Layout = tuple[tuple[int, ...], ...]  # the gradients of each bucket, in the order in which DDP reduces the buckets
_DEFAULT_CAPS_MB = (1, 25)


def layout(model: Model, arrival: Sequence[int], bucket_cap_mb: float | None) -> Layout:
    """The buckets of every step after the first few. `arrival` is the order of the gradients on rank 0."""
    caps_mb = [bucket_cap_mb] if bucket_cap_mb is not None else model.own_caps_mb or _DEFAULT_CAPS_MB
    limits = [int(cap * 2**20) for cap in caps_mb]
    if model.rebuilt is None:
        # With find_unused_parameters DDP keeps its first guess: it fills from the first parameter, and
        # reduces from the last. The small first bucket of the default thus comes last.
        full, open_ = _fill(model.gradients, range(len(model.gradients)), limits)
        return tuple(sorted([*full, *open_], key=min, reverse=True))
    full, open_ = _fill(model.gradients, arrival, limits)
    # Those that never filled up follow in the order of a C++ hash map, which the probe's own buckets show.
    place = {index: number for number, bucket in enumerate(model.rebuilt) for index in bucket}
    return (*full, *sorted(open_, key=lambda bucket: place[bucket[0]]))


def arrival_order(model: Model, arrived_ms: Sequence[float | None]) -> list[int]:
    """DDP's own order within each dtype, with the dtypes interleaved as in one backward pass of rank 0."""
    times = [math.inf if ms is None else ms for ms in arrived_ms]  # DDP puts those without a gradient last
    seen = sorted(range(len(times)), key=times.__getitem__)
    if model.rebuilt is None:
        return seen
    buckets = [iter(bucket) for bucket in model.rebuilt]
    place = {index: number for number, bucket in enumerate(model.rebuilt) for index in bucket}
    return [next(buckets[place[index]]) for index in seen]


def _fill(
    gradients: Sequence[Gradient], order: Iterable[int], limits: Sequence[int]
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The buckets that reached their limit, in that order, and those that did not."""
    full: list[tuple[int, ...]] = []
    members: dict[tuple[str, str], list[int]] = {}
    sizes: dict[tuple[str, str], int] = {}
    closed: dict[tuple[str, str], int] = {}
    for index in order:
        gradient = gradients[index]
        if gradient.sparse:
            full.append((index,))
            continue
        kind = gradient.dtype, gradient.device  # each kind has its own buckets, and goes through the limits itself
        members.setdefault(kind, []).append(index)
        sizes[kind] = sizes.get(kind, 0) + gradient.bytes
        # A bucket closes once it has reached the limit, so most are larger than that.
        if sizes[kind] >= limits[min(closed.get(kind, 0), len(limits) - 1)]:
            full.append(tuple(members.pop(kind)))
            sizes[kind], closed[kind] = 0, closed.get(kind, 0) + 1
    return full, [tuple(bucket) for bucket in members.values()]
