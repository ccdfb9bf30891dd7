"""How far the hosts' clocks are apart, from the collectives that they shared.

No rank leaves an all-reduce before all have entered it, which bounds the difference of two clocks from both sides.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from ddp_lab.core.runs.events import Done, Issue
from ddp_lab.core.runs.evidence import Evidence

_MEETINGS = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "monitored_barrier")  # and their variants
_RECENT_S = 60.0  # clocks drift, and the end of a job matters most

Host = str | None
Bounds = dict[Host, dict[Host, tuple[float, float]]]  # of how far the second host's clock is ahead of the first's


class Offset(NamedTuple):
    ahead_s: float
    error_s: float  # at most


def clock_offsets(evidence: Evidence) -> dict[Host, Offset]:
    """Against the host of the first rank. A host that no collective connects with that one is left out."""
    bounds, hosts = _bounds(evidence), [rank.host for rank in evidence.ranks if rank.journal.records][:1]
    offsets = dict.fromkeys(hosts, Offset(0.0, 0.0))
    for host in hosts:  # which grows
        for other, (low, high) in bounds[host].items():
            if other not in offsets:
                ahead_s = 0.0 if low <= 0 <= high else (low + high) / 2  # most clusters keep their clocks in step
                error_s = max(abs(ahead_s - low), abs(high - ahead_s))
                offsets[other] = Offset(offsets[host].ahead_s + ahead_s, offsets[host].error_s + error_s)
                hosts.append(other)
    return offsets


def _bounds(evidence: Evidence) -> Bounds:
    # For each collective and host: when its last rank entered, and when its first was seen to have left.
    meetings: dict[tuple[str, int], dict[Host, tuple[float, float]]] = defaultdict(dict)
    for rank in evidence.ranks:
        host, issues = rank.host, {(i.group, i.seq): i for i in rank.journal.all(Issue) if i.op.startswith(_MEETINGS)}
        dones = [done for done in rank.journal.all(Done) if (done.group, done.seq) in issues]
        last = {done.group: done.time for done in dones}
        for done in dones:
            if done.time >= last[done.group] - _RECENT_S:
                key = done.group, done.seq
                entered, left = meetings[key].get(host, (-math.inf, math.inf))
                meetings[key][host] = max(entered, issues[key].time), min(left, done.time)
    bounds: Bounds = defaultdict(dict)
    for members in meetings.values():
        (first, (first_entered, first_left)), *others = members.items()
        for host, (entered, left) in others:
            low, high = bounds[first].get(host, (-math.inf, math.inf))
            low, high = max(low, entered - first_left), min(high, left - first_entered)
            bounds[first][host], bounds[host][first] = (low, high), (-high, -low)
    return bounds
