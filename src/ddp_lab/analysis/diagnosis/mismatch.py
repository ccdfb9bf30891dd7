"""collective_mismatch: ranks paired collectives that do not belong together."""

import itertools
import math
import signal
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ddp_lab.analysis.diagnosis import differences
from ddp_lab.analysis.diagnosis.differences import Side
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.analysis.diagnosis.wording import at_line, collective, fold, minority, subject
from ddp_lab.core.phrases import counted, ranks_phrase
from ddp_lab.core.runs.events import Done, Dropped, Issue, Race
from ddp_lab.core.runs.records import Finding

_STRAGGLING_S = 1.0  # how long a verdict waits for the ranks that would make a majority
_RACE_S = 0.1  # two calls that lie further apart reach the backend in their order


@dataclass(frozen=True)
class Pairing:
    group: str
    seq: int
    issues: dict[int, Issue]


def first_mismatch(graph: WaitGraph) -> Pairing | None:
    """Later ones in its group follow from it."""
    seen: dict[tuple[str, int], tuple[object, ...]] = {}
    suspects = set()
    for rank in graph.ranks:
        for issue in rank.journal.all(Issue):
            call = issue[3:7], issue.module, issue.backward  # op, shape, dtype and argument
            if seen.setdefault((issue.group, issue.seq), call) != call:
                suspects.add((issue.group, issue.seq))
    pairings: dict[tuple[str, int], dict[int, Issue]] = defaultdict(dict)
    for rank in graph.ranks if suspects else ():
        for issue in rank.journal.all(Issue):
            # What a dying rank issues on its way out is no mistake of its own.
            if (issue.group, issue.seq) in suspects and issue.time < (rank.died_at or math.inf):
                pairings[issue.group, issue.seq][rank.rank] = issue
    earliest: dict[str, Pairing] = {}
    for (group, seq), issues in sorted(pairings.items()):
        if group not in earliest and _disagree(graph, group, issues):
            earliest[group] = Pairing(group, seq, issues)
    first = min(earliest.values(), key=lambda each: min(issue.time for issue in each.issues.values()), default=None)
    return first or _swapped(graph)


def is_unequal(graph: WaitGraph, group: str, seq: int) -> bool:
    return _disagree(graph, group, _issues_at(graph, group, seq))


def _issues_at(graph: WaitGraph, group: str, seq: int) -> dict[int, Issue]:
    def find(member: int) -> Issue | None:
        issues = reversed(graph.ranks[member].journal.all(Issue))
        return next((issue for issue in issues if issue.seq == seq and issue.group == group), None)

    return {member: issue for member in graph.members(group) if (issue := find(member))}


def _disagree(graph: WaitGraph, group: str, issues: dict[int, Issue]) -> bool:
    if not graph.members(group) or _agree(list(issues.values())):
        return False
    return "/" not in group or not _mixes_tags(graph, group)


def _swapped(graph: WaitGraph) -> Pairing | None:
    """The calls of two threads can reach the backend in another order than the journal, so that all journals agree.

    It shows only when the job has failed in two such calls, which all members had entered.
    """
    ending = graph.evidence.ending
    has_aborted = any(rank.exit and rank.exit.code == -signal.SIGABRT for rank in graph.ranks)
    if not (has_aborted or (graph.victims and not graph.peer_was_lost) or (ending and ending.reason == "hung")):
        return None
    for group, issues in (item for own in graph.open.values() for item in own.items() if "/" not in item[0]):
        for first, second in itertools.pairwise(issues):
            is_close = second.time - first.time < _RACE_S and first.thread != second.thread
            if is_close and not _agree([first, second]) and not graph.absent(group, second.seq):
                pairing = Pairing(group, first.seq, _issues_at(graph, group, first.seq))
                if _race(graph, pairing):
                    return pairing
    return None


def paired_wrongly(graph: WaitGraph, pairing: Pairing | None) -> Finding | None:
    if pairing is None or _awaits_more_ranks(graph, pairing):
        return None
    if race := _race(graph, pairing):
        return race
    issues = pairing.issues
    odd = _odd_ranks(graph, pairing)
    first = odd[0] if odd else min(issues)
    theirs = issues[first]
    rival = next(rank for rank, issue in issues.items() if not _agree([issue, theirs]))
    others = "the others" if odd and len(issues) > 2 else ranks_phrase([rival])
    difference = differences.describe(
        Side(ranks_phrase(odd or [first]), graph.ranks[first], theirs),
        Side(others, graph.ranks[rival], issues[rival]),
        is_majority=bool(odd),
    )
    advice = difference.advice
    if odd and theirs.handling:
        advice = "Handle that exception on all ranks together, or let it end the job."
    evidence = fold({rank: _saying(issue) for rank, issue in issues.items()}) + difference.evidence
    evidence += graph.earlier_shift(pairing.group, pairing.seq)
    step, where = min(issue.step for issue in issues.values()) if theirs.module else theirs.step, difference.where
    return Finding("collective_mismatch", "error", difference.message, advice, odd, [], step, where, evidence=evidence)


def _odd_ranks(graph: WaitGraph, pairing: Pairing) -> list[int]:
    issues = pairing.issues
    if odd := minority({rank: _ballot(issue) for rank, issue in issues.items()}):
        return odd
    handling = [rank for rank, issue in issues.items() if issue.handling]
    if 0 < len(handling) < len(issues):
        return handling
    # Without a majority, the groups beside this one vote: under HSDP or tensor parallelism they run the same code.
    votes = {rank: (_ballot(issue), issue.where) for rank, issue in issues.items()}
    sides = set(votes.values())
    for group in graph.groups_beside(pairing.group):
        theirs = {rank: (_ballot(each), each.where) for rank, each in _issues_at(graph, group, pairing.seq).items()}
        votes |= {rank: vote for rank, vote in theirs.items() if vote in sides}
    return [rank for rank in minority(votes) if rank in issues] if len(votes) > len(issues) else []


def harmless_race(graph: WaitGraph) -> Finding | None:
    """Two threads raced on one group, and by luck all ranks took one order."""
    for rank in graph.ranks:
        for race in rank.journal.all(Race):
            pairing = Pairing(race.group, race.seq, _issues_at(graph, race.group, race.seq))
            if len(graph.members(race.group)) > 1 and pairing.issues and (finding := _race(graph, pairing)):
                return replace(finding, severity="warning", message=f"{finding.message} This time the order held.")
    return None


def _race(graph: WaitGraph, pairing: Pairing) -> Finding | None:
    """Which rank differs is then left to chance, so none is to blame."""
    near = {
        rank: [issue for issue in graph.ranks[rank].journal.all(Issue) if issue.group == pairing.group]
        for rank in pairing.issues
    }
    rivals = list(pairing.issues.values())
    if len({(issue.thread is None, issue.origin) for issue in rivals}) == 1:
        rivals = next(filter(None, (_overlap(graph, rank, near[rank], pairing.seq) for rank in near)), [])
    if not rivals or all(len({issue.thread for issue in issues}) == 1 for issues in near.values()):
        return None
    theirs = next(issue for issue in rivals if issue.thread is not None)
    other = next(issue for issue in rivals if (issue.thread, issue.origin) != (theirs.thread, theirs.origin))
    where = theirs.origin or theirs.where
    return Finding(
        "collective_mismatch",
        "error",
        f"Two threads race on one process group: a thread that was set to work{at_line(where)} called "
        f"{collective(theirs)} while {'another' if other.thread else 'the main'} thread called {collective(other)}.",
        "Give the thread a group of its own, made by new_group(), as in dcp.async_save(..., process_group=group).",
        step=theirs.step,
        where=where,
        cause="thread_race",
        evidence=fold({rank: _saying(issue) for rank, issue in pairing.issues.items()}),
    )


def _overlap(graph: WaitGraph, rank: int, issues: list[Issue], seq: int) -> list[Issue]:
    """Two collectives around `seq`, of which one thread issued the second before another thread's first had ended."""
    ended = {done.seq: done.time for done in graph.ranks[rank].journal.all(Done) if done.group == issues[0].group}
    for first, second in itertools.pairwise(issue for issue in issues if abs(issue.seq - seq) <= 1):
        if first.thread != second.thread and second.time < ended.get(first.seq, math.inf):
            return [first, second]
    return []


def _mixes_tags(graph: WaitGraph, channel: str) -> bool:
    """Tags let messages overtake each other, so the n-th send need not be the n-th receive's."""
    journals = (graph.ranks[member].journal for member in graph.members(channel))
    return len({issue.argument for journal in journals for issue in journal.all(Issue) if issue.group == channel}) > 1


def paired_across_steps(graph: WaitGraph) -> Finding | None:
    """After a skipped backward pass the all-reduces still look alike, so only the rank's own count shows it."""
    drops: dict[tuple[str, int], dict[int, Dropped]] = defaultdict(dict)
    for rank in graph.ranks:
        for drop in rank.journal.all(Dropped):
            drops[drop.group, drop.seq][rank.rank] = drop
    for (group, seq), dropped in sorted(drops.items(), key=lambda item: min(drop.time for drop in item[1].values())):
        # A rank writes its count after the all-reduce, so its silence counts once it has gone further.
        witnesses = [rank for rank in graph.members(group) if rank in dropped or _is_past(graph, rank, group, seq)]
        counts = {rank: dropped[rank].forwards if rank in dropped else 0 for rank in witnesses}
        if ahead := [rank for rank, count in counts.items() if count > min(counts.values())]:
            drop = dropped[ahead[0]]
            return Finding(
                "collective_mismatch",
                "error",
                f"{subject(ahead)} ran a training forward pass{at_line(drop.where)} and skipped its backward, so from "
                f"step {drop.step} on gradients of different iterations are averaged together.",
                "Skip on all ranks together (all-reduce a flag first), or give this rank a stand-in batch.",
                ranks=ahead,
                step=drop.step,
                where=drop.where,
                evidence=fold(
                    {rank: f"{counted(count + 1, 'forward')} before this all-reduce" for rank, count in counts.items()}
                ),
            )
    return None


def _is_past(graph: WaitGraph, rank: int, group: str, seq: int) -> bool:
    evidence = graph.ranks[rank]
    issues = evidence.journal.all(Issue)
    first = next((issue.seq for issue in issues if issue.group == group), math.inf)
    stepped = any(issue.group == group and issue.seq > seq for issue in reversed(issues))
    return evidence.is_recorded and first <= seq and (stepped or evidence.has_left)


def _awaits_more_ranks(graph: WaitGraph, pairing: Pairing) -> bool:
    if graph.evidence.ending is not None or not graph.absent(pairing.group, pairing.seq):
        return False
    return all(graph.ranks[rank].idle_s < _STRAGGLING_S and graph.ranks[rank].exit is None for rank in pairing.issues)


def _agree(issues: list[Issue]) -> bool:
    if all(issue.op.startswith("all_to_all") for issue in issues) and any(
        issue.op != "all_to_all_single" for issue in issues
    ):
        return len({issue.dtype for issue in issues}) <= 1  # each pair of ranks has its own size
    # Modules of one size pair without an error, and each rank then computes with pieces of the other's weights.
    modules = {(issue.module, issue.backward) for issue in issues if issue.module}
    return len({_essence(issue) for issue in issues}) <= 1 and len(modules) <= 1


def _ballot(issue: Issue) -> Hashable:
    return _essence(issue), issue.module, issue.backward


def _essence(issue: Issue) -> Hashable:
    """What the ranks of one collective must agree on."""
    shapes = [[int(size) for size in shape.split("x")] for shape in issue.shape.split(",") if shape]
    if issue.op in ("all_reduce", "reduce", "all_gather", "gather"):  # these pair elements by position
        sizes: Hashable = tuple(tuple(size for size in shape if size != 1) for shape in shapes)
    else:
        sizes = tuple(math.prod(shape) for shape in shapes)
    return issue.op.replace("recv", "send"), sizes, issue.dtype, issue.argument


def _saying(issue: Issue) -> str:
    thread = f", on the thread {issue.thread}" if issue.thread else ""
    handling = f", while handling {issue.handling}" if issue.handling else ""
    return f"step {issue.step}, {collective(issue, sized=True)}{thread}{handling}"
