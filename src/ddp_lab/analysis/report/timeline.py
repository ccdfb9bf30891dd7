"""All ranks' steps and collectives on one clock, from their journals, in the Trace Event Format that Perfetto reads."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_lab.analysis.report.clocks import Offset, clock_offsets
from ddp_lab.core.runs.events import Crash, Done, Issue, Joined, Joining, Left, StepEnd
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Finding

_STEPS, _STATE = "steps", "state"
_STEP_FIELDS = ("time_ms", "input_ms", "forward_ms", "backward_ms", "waited_ms", "gc_ms", "memory_mib", "where")
_CALL_FIELDS = ("seq", "step", "where", "group", "argument", "role", "thread", "handling")
_NOTABLY_IDLE_S = 0.5


@dataclass(frozen=True)
class _Slice:
    """Its times are the host's own."""

    track: str
    name: str
    start: float
    end: float | None  # None: the rank never got to its end
    details: dict[str, Any] = field(default_factory=dict)


def timeline(evidence: Evidence, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """None if no rank has a journal."""
    offsets = clock_offsets(evidence)
    ranks = [(rank, offsets.get(rank.host), list(_slices(rank, findings))) for rank in evidence.ranks]
    moments = [
        moment - (offset.ahead_s if offset else 0.0)
        for rank, offset, slices in ranks
        for moment in (*(each.start for each in slices), *([_last_seen(rank)] if slices else []))
    ]
    if not moments:
        return None
    begin, end = min(moments), max(moments)
    events: list[dict[str, Any]] = []
    row_numbers = itertools.count(len(ranks) + 1)  # as thread ids, which must differ from all process ids
    for rank, offset, slices in ranks:
        ahead_s = offset.ahead_s if offset else 0.0
        events += _describe(rank, offset)
        own_end = _last_seen(rank) if _has_ended(rank) else end + ahead_s
        events += _events(rank.rank, slices, begin + ahead_s, own_end, row_numbers)
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _slices(rank: RankEvidence, findings: Sequence[Finding]) -> Iterator[_Slice]:
    yield from _steps(rank)
    yield from _states(rank)
    for finding in findings:
        if finding.severity == "error" and rank.journal.records and rank.rank in (finding.ranks or [rank.rank]):
            details = {"message": finding.message, "step": finding.step, "where": finding.where}
            yield _Slice(_STATE, finding.kind, _last_seen(rank), _last_seen(rank), details)
    yield from _collectives(rank)


def _steps(rank: RankEvidence) -> Iterator[_Slice]:
    previous: StepEnd | None = None
    for end in rank.journal.all(StepEnd):
        start = end.time - end.time_ms / 1e3
        details = {name: getattr(end, name) for name in _STEP_FIELDS}
        # On a GPU the length is the device's, which may be more than the host took.
        yield _Slice(_STEPS, f"step {end.step}", max(start, previous.time) if previous else start, end.time, details)
        previous = end
    if previous and not rank.has_left and not rank.succeeded:
        yield _Slice(_STEPS, f"step {previous.step + 1}", previous.time, None)


def _states(rank: RankEvidence) -> Iterator[_Slice]:
    journal, heartbeat = rank.journal, rank.journal.heartbeat
    for joining in journal.all(Joining):
        joined = next((each.time for each in journal.all(Joined) if each.time >= joining.time), None)
        yield _Slice(_STATE, "init_process_group", joining.time, joined, {"where": joining.where})
    for left in journal.all(Left):
        yield _Slice(_STATE, "left the group", left.time, left.time, {"where": left.where})
    for crash in journal.all(Crash):
        name = crash.error.partition("\n")[0][:100]
        yield _Slice(_STATE, name, crash.time, crash.time, {"where": crash.where, "traceback": crash.traceback})
    if heartbeat and heartbeat.idle_s >= _NOTABLY_IDLE_S:
        name = f"no progress at {heartbeat.where}" if heartbeat.where else "no progress"
        details = {"phase": heartbeat.phase, "stack": "\n".join(heartbeat.stack)}
        yield _Slice(_STATE, name, heartbeat.time - heartbeat.idle_s, heartbeat.time, details)


def _collectives(rank: RankEvidence) -> Iterator[_Slice]:
    dones = {(done.group, done.seq): done.time for done in rank.journal.all(Done)}
    ends: dict[str, float] = {}  # a collective without a record of its end was over when a later one of its group was
    slices = []
    for issue in reversed(rank.journal.all(Issue)):
        if (issue.group, issue.seq) in dones:
            ends[issue.group] = dones[issue.group, issue.seq]
        details = {name: getattr(issue, name) for name in _CALL_FIELDS}
        name = f"{issue.op} {issue.dtype}[{issue.shape}]" if issue.shape else issue.op
        name += f" for {issue.module}" if issue.module else ""
        track = f"group {issue.group.partition('/')[0]}" + (", point to point" if "/" in issue.group else "")
        slices.append(_Slice(track, name, issue.time, ends.get(issue.group), details))
    return reversed(slices)


def _last_seen(rank: RankEvidence) -> float:
    journal = rank.journal
    latest = (getattr(records[-1], "time", 0.0) for records in journal.records.values() if records)
    return max(journal.heartbeat.time if journal.heartbeat else 0.0, *latest, 0.0)


def _has_ended(rank: RankEvidence) -> bool:
    return rank.died_at is not None or rank.succeeded


def _describe(rank: RankEvidence, offset: Offset | None) -> list[dict[str, Any]]:
    name = f"rank {rank.rank} on {rank.host}" if rank.host else f"rank {rank.rank}"
    if not rank.journal.records:
        name += " (nothing recorded)"
    elif offset is None:
        name += " (clock not aligned)"
    elif offset.error_s:
        name += f" (clock {offset.ahead_s * 1e3:+,.1f} ms, ±{offset.error_s * 1e3:,.1f})"
    return [{"ph": "M", "pid": _pid(rank.rank), "name": "process_name", "args": {"name": name}}]


def _pid(rank: int) -> int:
    return rank + 1  # Perfetto takes 0 for the kernel


def _events(
    rank: int, slices: Sequence[_Slice], zero: float, end: float, numbers: Iterator[int]
) -> Iterator[dict[str, Any]]:
    """Slices of one row must not overlap, so a track has as many rows as it needs."""
    rows: dict[str, list[list[int]]] = defaultdict(list)  # each row's number, and the microsecond at which it is free
    order = {track: index for index, track in enumerate(dict.fromkeys(each.track for each in slices))}
    for each in sorted(slices, key=lambda each: (order[each.track], each.start)):
        start_us = round((each.start - zero) * 1e6)
        end_us = max(start_us, round(((end if each.end is None else each.end) - zero) * 1e6))
        row = next((row for row in rows[each.track] if row[1] <= start_us), None)
        if row is None:
            rows[each.track].append(row := [next(numbers), 0])
            yield {"ph": "M", "pid": _pid(rank), "tid": row[0], "name": "thread_name", "args": {"name": each.track}}
        row[1] = end_us
        yield {
            **({"ph": "i", "s": "t"} if each.end == each.start else {"ph": "X", "dur": end_us - start_us}),
            "pid": _pid(rank),
            "tid": row[0],
            "ts": start_us,
            "name": each.name if each.end is not None else f"{each.name} (unfinished)",
            "args": {name: value for name, value in each.details.items() if value not in (None, "")},
        }
