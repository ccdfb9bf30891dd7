"""How long one call takes, among calls that follow each other without a pause."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import torch
import torch.distributed as dist

from ddp_lab.distributed.instant import Instant
from ddp_lab.training.context import Context

T = TypeVar("T")
_BATCHES = 5


def time_us(ctx: Context, call: Callable[[], object], align: Callable[[], object]) -> float:
    """This rank's median over a few batches of `steps` calls in all. `align` waits for the ranks that take part."""
    for _ in range(ctx.job.warmup_steps):
        call()
    if ctx.device.type == "cuda":
        torch.cuda.synchronize(ctx.device)
    align()
    batches = [len(range(first, ctx.job.steps, _BATCHES)) for first in range(min(_BATCHES, ctx.job.steps))]
    marks = [Instant(ctx.device)]
    for calls in batches:
        for _ in range(calls):
            call()
        marks.append(Instant(ctx.device))
    spans_ms = [end.ms_since(start) for start, end in pairwise(marks)]
    return statistics.median(1e3 * span / calls for span, calls in zip(spans_ms, batches, strict=True))


def from_all_ranks(ctx: Context, value: T) -> list[T]:
    values = [value] * ctx.world_size
    dist.all_gather_object(values, value)
    return values
