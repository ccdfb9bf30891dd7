"""`log_buckets`: when each gradient bucket was ready and when it was reduced."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from ddp_lab.core.step import Step
from ddp_lab.distributed.comm_hooks import CommHook
from ddp_lab.distributed.instant import Instant
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.clock import StepClock


@dataclass
class _Reduction:
    index: int
    is_last: bool
    bytes: int
    parameter_count: int
    ready: Instant
    done: Instant


class BucketLog(Hooks):
    def __init__(self, ctx: Context, clock: StepClock, comm_hook: CommHook | None) -> None:
        self._ctx, self._clock = ctx, clock
        self._comm_hook = comm_hook or (lambda _state, bucket: allreduce_hook(dist.group.WORLD, bucket))  # type: ignore[arg-type]
        self._reductions: list[_Reduction] = []

    def reduce(self, state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """The comm hook: the job's own, with a moment taken on each side."""
        device, now = self._ctx.device, Instant(self._ctx.device)
        record = _Reduction(
            bucket.index(), bucket.is_last(), bucket.buffer().nbytes, len(bucket.parameters()), now, now
        )
        self._reductions.append(record)

        # On a GPU this runs at once, but on a stream that waits for the reduction.
        def finish(reduced: torch.futures.Future[torch.Tensor]) -> torch.Tensor:
            record.done = Instant(device)
            return reduced.value()

        return self._comm_hook(state, bucket).then(finish)

    def step_begin(self, step: Step) -> None:
        self._reductions = []

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        start, on_gpu = self._clock.started, self._ctx.device.type == "cuda"
        hidden_ms = exposed_ms = 0.0
        spans: list[tuple[float, float]] = []
        for record in self._reductions:
            ready_ms, done_ms = record.ready.ms_since(start), record.done.ms_since(start)
            spans.append((ready_ms, done_ms))
            if record.is_last:  # the backward pass has nothing left to compute
                hidden, exposed = split_overlap(spans, backward_end=ready_ms)
                hidden_ms, exposed_ms, spans = hidden_ms + hidden, exposed_ms + exposed, []
            if step.measured is None:
                continue
            row = {
                "rank": self._ctx.rank,
                "config": self._ctx.job.name,
                "iteration": step.measured,
                "bucket_index": record.index,
                "is_last": record.is_last,
                "bucket_bytes": record.bytes,
                "parameter_count": record.parameter_count,
                "ready_host_us": round((record.ready.host_s - start.host_s) * 1e6),
                "done_host_us": None if on_gpu else round(done_ms * 1e3),
                "ready_gpu_us": round(ready_ms * 1e3) if on_gpu else None,
                "done_gpu_us": round(done_ms * 1e3) if on_gpu else None,
            }
            self._ctx.files.add_row("buckets", row)
        metrics["bucket_count"] = len({record.index for record in self._reductions})
        metrics["comm_hidden_ms"], metrics["comm_exposed_ms"] = round(hidden_ms, 4), round(exposed_ms, 4)


def split_overlap(spans: Iterable[tuple[float, float]], backward_end: float) -> tuple[float, float]:
    """How long at least one of `spans` was open before `backward_end`, and how long after it."""
    before = after = 0.0
    covered = float("-inf")
    for begin, end in sorted(spans):
        begin, covered = max(begin, covered), max(end, covered)
        before += max(0.0, min(end, backward_end) - begin)
        after += max(0.0, end - max(begin, backward_end))
    return before, after
