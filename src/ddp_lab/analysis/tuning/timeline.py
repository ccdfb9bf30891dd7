"""Plays one backward pass through, with its buckets on one link that takes time from the computation."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.core.runs.probes import Cost


@dataclass(frozen=True)
class Bucket:
    ready_ms: float  # in an undisturbed backward pass, whose last gradient comes at 0
    queued_ms: float  # when the host had queued that work, on a GPU
    cost: Cost
    copies_back: bool


class _Rank:
    """Computes at full speed, less what the reduction that is under way takes from it."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.reductions: deque[tuple[float, float, float]] = deque()  # begin, end, and the share that it takes

    def compute(self, work_ms: float) -> None:
        while work_ms > 0 and self.reductions:
            begin, end, share = self.reductions[0]
            if end <= self.now:
                self.reductions.popleft()
                continue
            until, speed = (begin, 1.0) if self.now < begin else (end, 1.0 - share)
            if (until - self.now) * speed >= work_ms:
                self.now += work_ms / speed
                return
            work_ms, self.now = work_ms - (until - self.now) * speed, until
        self.now += max(0.0, work_ms)


def added_ms(buckets: Sequence[Bucket], busy: float, on_gpu: bool) -> float:
    """By how much reducing `buckets`, in this order, makes the backward pass longer.

    `busy` is the share of the backward pass that needs what a reduction needs too: 0 if it only sleeps.
    """
    if not buckets:
        return 0.0
    reached = buckets[0].ready_ms
    rank, link_free, host_delay, done = _Rank(reached), reached, 0.0, []
    for bucket in buckets:
        cost = bucket.cost
        rank.compute(bucket.ready_ms - reached)
        reached = max(reached, bucket.ready_ms)
        if on_gpu:  # issuing holds up the host, which matters once the GPU has caught up with it
            rank.now = max(rank.now, bucket.queued_ms + host_delay)
            host_delay += cost.issue_ms
        issued, blocked = rank.now, 0.0 if on_gpu else cost.issue_ms
        rank.now += blocked
        begin = max(rank.now, link_free)
        taken = busy * max(0.0, cost.drag_ms - blocked)
        # Switching between the two can cost more than the whole reduction takes by itself.
        link_free = max(begin + taken, max(issued, link_free) + cost.queued_ms)
        if link_free > begin:
            rank.reductions.append((begin, link_free, min(1.0, taken / (link_free - begin))))
        done.append(max(link_free, issued + cost.alone_ms))
    rank.compute(-reached)
    for bucket, done_ms in zip(buckets, done, strict=True):
        rank.now = max(rank.now, done_ms)
        if bucket.copies_back:
            rank.compute(bucket.cost.copy_ms)
    return rank.now
