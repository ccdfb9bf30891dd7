"""A run's steps as arrays of [rank, step], and each step split into what the rank spent it on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from ddp_lab.analysis.runs import is_number
from ddp_lab.runs.events import Done, Issue, StepEnd
from ddp_lab.runs.evidence import RankEvidence, read_evidence
from ddp_lab.runs.folder import RunFolder

Grid = NDArray[numpy.float64]  # [rank, step], with NaN for what is not known
MEMORY_FIELDS = ("memory_allocated_mib", "memory_resident_mib")
_FIELDS = (
    "step_time_ms",
    "input_ms",
    "forward_ms",
    "backward_ms",
    "comm_exposed_ms",
    "memory_peak_mib",
    *MEMORY_FIELDS,
)


@dataclass(frozen=True)
class StepGrid:
    """The measured steps, or the warm-up of a run that got no further."""

    steps: list[int]
    fields: dict[str, Grid]  # of metrics_rank{r}.jsonl; only those that the run has
    waiting: Grid | None  # for peers, in ms; None without the journals of two ranks
    parts: dict[str, Grid]  # these add up to the step time


def read_grid(folder: RunFolder) -> StepGrid | None:
    steps, fields = _read_fields(folder)
    if "step_time_ms" not in fields:
        return None
    total = fields["step_time_ms"]
    own_loop = "backward_ms" in fields
    waiting, gradient_waiting, reached = _read_arrivals(folder, steps, total.shape, own_loop)
    input_ms = numpy.clip(numpy.nan_to_num(fields.get("input_ms", 0 * total)), 0, total)
    left, parts = total - input_ms, {"input": input_ms} if "input_ms" in fields else {}

    # From its last gradient until DDP returns, a rank first waits for its peers' and then for the all-reduce.
    tail = fields.get("comm_exposed_ms")
    if tail is None and not numpy.isnan(reached).all():
        tail = (input_ms + fields.get("forward_ms", 0.0) + fields["backward_ms"] if own_loop else total) - reached
    if numpy.isnan(waiting).all() or len(total) == 1:
        if tail is None:
            return StepGrid(steps, fields, None, parts | {"compute and communication": left} if parts else {})
        name = "exposed communication" if len(total) == 1 else "waiting and exposed communication"
        tail = numpy.clip(numpy.nan_to_num(tail), 0, left)
        return StepGrid(steps, fields, None, parts | {"compute": left - tail, name: tail})
    waiting = numpy.clip(waiting, 0, left)
    if tail is None:
        parts |= {"compute and communication": left - waiting, "waiting for peers": waiting}
    else:
        exposed = numpy.clip(numpy.nan_to_num(tail - gradient_waiting), 0, left - waiting)
        parts |= {"compute": left - waiting - exposed, "waiting for peers": waiting, "exposed communication": exposed}
    return StepGrid(steps, fields, waiting, parts)


def _read_fields(folder: RunFolder) -> tuple[list[int], dict[str, Grid]]:
    tables = {}  # [line, (step, warmup, *fields)]
    for rank in folder.ranks_with_steps():
        lines = [line for line in folder.rank(rank).read_steps() if isinstance(line["step"], int)]
        rows = [[line["step"], bool(line.get("warmup")), *(_figure(line.get(n)) for n in _FIELDS)] for line in lines]
        if rows:
            tables[rank] = numpy.array(rows, dtype=float)
    if not tables:
        return [], {}
    if not all(table[:, 1].all() for table in tables.values()):
        tables = {rank: table[table[:, 1] == 0] for rank, table in tables.items()}
    steps = numpy.unique(numpy.concatenate([table[:, 0] for table in tables.values()]))
    grids = numpy.full((len(_FIELDS), max(tables) + 1, len(steps)), numpy.nan)
    for rank, table in tables.items():
        grids[:, rank, numpy.searchsorted(steps, table[:, 0])] = table[:, 2:].T
    fields = {name: grid for name, grid in zip(_FIELDS, grids, strict=True) if not numpy.isnan(grid).all()}
    return [int(step) for step in steps], fields


def _figure(value: Any) -> float:
    return value if is_number(value) else numpy.nan


def _read_arrivals(
    folder: RunFolder, steps: Sequence[int], shape: tuple[int, ...], own_loop: bool
) -> tuple[Grid, Grid, Grid]:
    """The waiting in all, that for gradients, and how long the rank took to reach its last gradients.

    A rank waits at a collective for as long as the last member arrives after it. Arrivals are measured from the last
    moment that the ranks passed together, so the hosts' clocks do not matter.
    """
    columns = {step: column for column, step in enumerate(steps)}
    meetings: dict[tuple[str, int], list[tuple[int, Issue, float]]] = defaultdict(list)
    for rank in read_evidence(folder).ranks[: shape[0]]:
        arrivals = {(done.group, done.seq): done.arrival_ms for done in rank.journal.all(Done)}
        for issue in _meeting_points(rank, own_loop):
            if issue.step in columns and (arrival_ms := arrivals.get((issue.group, issue.seq))) is not None:
                meetings[issue.group, issue.seq].append((rank.rank, issue, arrival_ms))
    blocked, overlapped, gradient, reached = (numpy.zeros(shape) for _ in range(4))
    seen, reduced = numpy.zeros(shape, dtype=bool), numpy.zeros(shape, dtype=bool)
    for members in meetings.values():
        last_ms = max(arrival_ms for _, _, arrival_ms in members)
        for member, issue, arrival_ms in members:
            cell, wait_ms = (member, columns[issue.step]), last_ms - arrival_ms
            seen[cell] |= len(members) > 1
            if issue.role == "async":
                overlapped[cell] = max(overlapped[cell], wait_ms)
            else:
                blocked[cell] += wait_ms
            if issue.role == "gradient":
                reduced[cell] = True
                gradient[cell] += wait_ms
                reached[cell] += arrival_ms
    # A delay seen at an asynchronous collective is waited for either there or at the next one, but only once.
    waiting = numpy.maximum(blocked, overlapped)
    return numpy.where(seen, waiting, numpy.nan), gradient, numpy.where(reduced, reached, numpy.nan)


def _meeting_points(rank: RankEvidence, own_loop: bool) -> list[Issue]:
    """The collectives that can hold the rank up. Of a backward pass's buckets that is only the last."""
    by_step: dict[int, list[Issue]] = defaultdict(list)
    for issue in rank.journal.all(Issue):
        if "/" not in issue.group:  # a pipeline's stages wait for each other's sends by design
            by_step[issue.step].append(issue)
    points = []
    for end in rank.journal.all(StepEnd)[0 if rank.journal.whole else 1 :]:  # the first may be cut off
        issues = by_step[end.step]
        buckets = [index for index, issue in enumerate(issues) if issue.role == "gradient"]
        each = max(1, len(buckets) // max(1, end.reductions))
        lasts = set(buckets[::-each])
        if own_loop and buckets:  # what follows, such as the all-reduce of the loss, is off the clock
            issues = issues[: buckets[-1] + 1]
        points += [issue for index, issue in enumerate(issues) if issue.role != "gradient" or index in lasts]
    return points
