"""A run's steps as arrays of [rank, step], and each step split into what the rank spent it on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from ddp_lab.analysis.step_table import read_table
from ddp_lab.core.runs.events import Done, Issue, StepEnd
from ddp_lab.core.runs.evidence import RankEvidence, read_evidence
from ddp_lab.core.runs.folder import RunFolder

Grid = NDArray[numpy.float64]  # [rank, step], with NaN for what is not known
MEMORY_FIELDS = ("memory_allocated_mib", "memory_resident_mib")
MOST_COLUMNS = 240  # more steps than these are drawn in bins
_IN_DETAIL = ("step_time_ms", "input_ms", "forward_ms", "backward_ms", "optimizer_ms", "comm_exposed_ms")
_IN_OUTLINE = ("step_time_ms", "memory_peak_mib", *MEMORY_FIELDS)
_MOST_CELLS = 2**17  # of a grid; a larger run has only its last steps in detail


@dataclass(frozen=True)
class Outline:
    """One field over all steps, in bins."""

    steps: list[int]  # the first of each bin
    bin_size: int
    lowest: Grid  # [rank, bin]
    highest: Grid
    means: NDArray[numpy.float64]  # [rank]

    def set_rank(self, rank: int, values: NDArray[numpy.float64]) -> None:
        """`values` has one for each step."""
        starts = numpy.arange(0, len(values), self.bin_size)
        self.lowest[rank], self.highest[rank] = numpy.fmin.reduceat(values, starts), numpy.fmax.reduceat(values, starts)
        if (known := values[~numpy.isnan(values)]).size:
            self.means[rank] = known.mean()


@dataclass(frozen=True)
class StepGrid:
    """The measured steps, or the warm-up of a run that got no further. Only fields that the run has are here."""

    step_count: int
    outlines: dict[str, Outline]
    steps: list[int]  # the last ones, which the rest is about
    fields: dict[str, Grid]  # of metrics_rank{r}.jsonl
    waiting: Grid | None  # for peers, in ms; None without the journals of two ranks
    parts: dict[str, Grid]  # these add up to the step time


def read_grid(folder: RunFolder) -> StepGrid | None:
    ranks = folder.ranks_with_steps()
    if not (all_steps := _steps_to_show(folder, ranks)):
        return None
    steps = all_steps[-max(1, _MOST_CELLS // (ranks[-1] + 1)) :]
    outlines, fields = _read_fields(folder, ranks, all_steps, len(steps))
    return StepGrid(len(all_steps), outlines, steps, fields, *_split(folder, steps, fields))


def _split(folder: RunFolder, steps: Sequence[int], fields: dict[str, Grid]) -> tuple[Grid | None, dict[str, Grid]]:
    total = fields["step_time_ms"]
    own_loop = "backward_ms" in fields and folder.read_job().get("workload", {}).get("_name_") != "script"
    ranks, columns = read_evidence(folder).ranks[: len(total)], {step: column for column, step in enumerate(steps)}
    waiting, tail_waiting, reached = _read_arrivals(ranks, columns, total.shape, own_loop)
    input_ms = numpy.clip(numpy.nan_to_num(fields.get("input_ms", 0 * total)), 0, total)
    left, parts = total - input_ms, {"input": input_ms} if "input_ms" in fields else {}

    # From its last gradient until DDP returns, a rank first waits for its peers' and then for the all-reduce.
    tail = fields.get("comm_exposed_ms")
    held, is_pipeline = _read_waits(ranks, columns, total.shape)
    if not numpy.isnan(held).all():  # a split model has no such tail, but the recorder timed all of its waits
        tail, tail_waiting = held, numpy.fmin(numpy.nan_to_num(waiting), held)
        # When a stage's peer sent is not known, so its waiting and the transfer cannot be told apart.
        waiting = numpy.where(is_pipeline | numpy.isnan(waiting), numpy.nan, tail_waiting)
    elif tail is None and not numpy.isnan(reached).all():
        tail = (input_ms + fields.get("forward_ms", 0.0) + fields["backward_ms"] if own_loop else total) - reached
    if numpy.isnan(waiting).all() or len(total) == 1:
        if tail is None:
            return None, parts | {"compute and communication": left} if parts else {}
        name = "exposed communication" if len(total) == 1 else "waiting and exposed communication"
        tail = numpy.clip(numpy.nan_to_num(tail), 0, left)
        return None, parts | {"compute": left - tail, name: tail}
    waiting = numpy.clip(waiting, 0, left)
    if tail is None:
        parts |= {"compute and communication": left - waiting, "waiting for peers": waiting}
    else:
        exposed = numpy.clip(numpy.nan_to_num(tail - tail_waiting), 0, left - waiting)
        parts |= {"compute": left - waiting - exposed, "waiting for peers": waiting, "exposed communication": exposed}
    return waiting, parts


def _steps_to_show(folder: RunFolder, ranks: Sequence[int]) -> list[int]:
    """Those of the rank that got furthest."""
    if not ranks:
        return []
    table = read_table(max(map(folder.rank, ranks), key=lambda files: files.last_step() or 0), ["warmup"])
    measured = table[table["warmup"] != 1]
    return list(map(int, (measured if len(measured) else table)["step"]))


def _read_fields(
    folder: RunFolder, ranks: Sequence[int], steps: list[int], detailed: int
) -> tuple[dict[str, Outline], dict[str, Grid]]:
    """The outlines of all `steps`, and the grids of the last `detailed`. Only one rank's lines are held at a time."""

    def unknown(*columns: int) -> Grid:
        return numpy.full((ranks[-1] + 1, *columns), numpy.nan)

    size, numbers = -(-len(steps) // MOST_COLUMNS), numpy.array(steps, dtype=float)
    bins = steps[::size]
    outlines = {name: Outline(bins, size, unknown(len(bins)), unknown(len(bins)), unknown()) for name in _IN_OUTLINE}
    fields = {name: unknown(detailed) for name in _IN_DETAIL}
    for rank in ranks:
        table = read_table(folder.rank(rank), (*_IN_DETAIL, *_IN_OUTLINE))
        _, ours, theirs = numpy.intersect1d(numbers, table["step"], assume_unique=True, return_indices=True)
        aligned = numpy.full(len(steps), numpy.nan, table.dtype)
        aligned[ours] = table[theirs]
        for name, outline in outlines.items():
            outline.set_rank(rank, aligned[name])
        for name, grid in fields.items():
            grid[rank] = aligned[name][-detailed:]
    return (
        {name: outline for name, outline in outlines.items() if not numpy.isnan(outline.means).all()},
        {name: grid for name, grid in fields.items() if not numpy.isnan(grid).all()},
    )


def _read_waits(ranks: Sequence[RankEvidence], columns: dict[int, int], shape: tuple[int, ...]) -> tuple[Grid, bool]:
    """How long each rank was held up by collectives, sends and receives; and whether the ranks form a pipeline."""
    held, is_pipeline = numpy.full(shape, numpy.nan), False
    for rank in ranks:
        for end in rank.journal.all(StepEnd):
            if end.waited_ms is not None and end.step in columns:
                held[rank.rank, columns[end.step]] = end.waited_ms
                is_pipeline |= end.stage is not None
    return held, is_pipeline


def _read_arrivals(
    ranks: Sequence[RankEvidence], columns: dict[int, int], shape: tuple[int, ...], own_loop: bool
) -> tuple[Grid, Grid, Grid]:
    """The waiting in all, that for gradients, and how long the rank took to reach its last gradients.

    A rank waits at a collective for as long as the last member arrives after it. Arrivals are measured from the last
    moment that the ranks passed together, so the hosts' clocks do not matter.
    """
    meetings: dict[tuple[str, int], list[tuple[int, Issue, float]]] = defaultdict(list)
    for rank in ranks:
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
            if issue.is_async and not _is_bucket(issue):
                overlapped[cell] = max(overlapped[cell], wait_ms)
            else:
                blocked[cell] += wait_ms
            if _is_bucket(issue):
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
        buckets = [index for index, issue in enumerate(issues) if _is_bucket(issue)]
        each = max(1, len(buckets) // max(1, end.reductions))
        lasts = set(buckets[::-each])
        if own_loop and (timed := [index for index, issue in enumerate(issues) if issue.is_frameworks]):
            issues = issues[: timed[-1] + 1]  # what follows, such as the all-reduce of the loss, is off the clock
        points += [issue for index, issue in enumerate(issues) if not _is_bucket(issue) or index in lasts]
    return points


def _is_bucket(issue: Issue) -> bool:
    """An all-reduce of gradients, which the backward pass waits for only at its end."""
    return issue.role == "gradient" and issue.op == "all_reduce"
