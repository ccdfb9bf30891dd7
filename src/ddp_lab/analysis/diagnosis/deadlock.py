"""The proof of a deadlock, the one reason to stop a script whose ranks all live. docs/diagnosis.md states it.

Journals are read one after another, at any pace. That does no harm. A heartbeat gives a rank's waits together with
its counts of collectives, and counts only rise. So the first rank of a circle to be released would need a rank
that had been released before it.
"""

import functools
import math

from ddp_lab.analysis.diagnosis.mismatch import Pairing, is_unequal
from ddp_lab.analysis.diagnosis.wait_graph import Hold, Wait, WaitGraph
from ddp_lab.core.runs.events import Joining
from ddp_lab.core.runs.evidence import RankEvidence

_Kind = tuple[str, int, str, bool]  # group, seq, op, and whether on a GPU
_BLOCKED_S = 0.5  # a call that needs no peer, such as a buffered send, has returned by then
_BLOCKED_AFTER_MISMATCH_S = 10.0
_ROOTED = ("broadcast", "scatter", "reduce", "gather", "gather_into_tensor")  # these can end without some members


def stuck_ranks(graph: WaitGraph) -> dict[int, Wait]:
    """The ranks whose wait can never end.

    It takes all blocked ranks for stuck, and strikes out those that could yet be released, until none is left.
    """
    holds = {rank: own for rank, own in graph.holds.items() if graph.ranks[rank].idle_s >= _BLOCKED_S}
    if not holds:
        return {}
    gone = _gone(graph, rounds=max(len(graph.ranks[rank].journal.all(Joining)) for rank in holds))
    threaded = {rank.rank for rank in graph.ranks if _has_threads(rank)}
    stuck = holds
    while True:
        # A rank whose default stream is stuck can still enter a collective on the CPU. A side stream holds up nothing.
        held = {rank: {hold.holds for hold in own} for rank, own in stuck.items() if rank not in threaded}
        silent = {
            False: gone | {rank for rank, what in held.items() if "host" in what},
            True: gone | {rank for rank, what in held.items() if what != {"side stream"}},
        }
        kinds = {_kind(hold): hold for own in stuck.values() for hold in own}  # many ranks share one
        hopeless = {kind for kind, hold in kinds.items() if _needs_one_of(hold.wait, silent[hold.on_gpu])}
        remaining = {rank: left for rank, own in stuck.items() if (left := _still_held(own, hopeless))}
        if sum(map(len, remaining.values())) == sum(map(len, stuck.values())):
            return {rank: own[0].wait for rank, own in stuck.items()}
        stuck = remaining


def _still_held(holds: list[Hold], hopeless: set[_Kind]) -> list[Hold]:
    """Where the host may be waiting for any of several collectives, it is stuck only if none of them can end."""
    is_host_stuck = all(_kind(hold) in hopeless for hold in holds if hold.holds_host)
    return [hold for hold in holds if (is_host_stuck if hold.holds_host else _kind(hold) in hopeless)]


def in_rendezvous(graph: WaitGraph) -> bool:
    """A rank waits for the whole world to join, and one of that world has exited."""
    exited = min((len(rank.journal.all(Joining)) for rank in graph.ranks if _has_exited(rank)), default=None)
    for rank in graph.ranks if exited is not None else ():
        joinings, heartbeat = rank.journal.all(Joining), rank.journal.heartbeat
        # NCCL may connect only in the first collective, so a rank can have joined and still wait for that.
        waits = rank.rank in graph.holds or (rank.is_joining and bool(heartbeat and heartbeat.blocked))
        is_alive = rank.died_at is None and not rank.succeeded
        if waits and is_alive and len(joinings) > (exited or 0) and joinings[-1].world_size >= len(graph.ranks):
            return True
    return False


def after_mismatch(graph: WaitGraph, pairing: Pairing) -> bool:
    """Some mismatches complete with wrong values, and then the script runs on. This one, or one after it, has not."""

    @functools.cache
    def seconds_needed(group: str, seq: int) -> float:
        if not all(_has_rested_in(graph, member, group, seq) for member in graph.members(group)):
            return math.inf
        if is_unequal(graph, group, seq):
            return _BLOCKED_S
        return _BLOCKED_AFTER_MISMATCH_S if group == pairing.group and seq > pairing.seq else math.inf

    for rank, holds in graph.holds.items():
        groups = {hold.oldest.group for hold in holds if hold.holds_host}
        certain = [hold.oldest for hold in holds if len(groups) == 1 or not hold.holds_host]
        if any(graph.ranks[rank].idle_s >= seconds_needed(issue.group, issue.seq) for issue in certain):
            return True
    return False


def _has_rested_in(graph: WaitGraph, member: int, group: str, seq: int) -> bool:
    """It entered a while ago, so the collective has had its chance to complete."""
    rank = graph.ranks[member]
    heartbeat = rank.journal.heartbeat
    if rank.exit is not None or rank.has_left:
        return graph.issued[member].get(group, 0) >= seq
    if heartbeat is None or heartbeat.idle_s < _BLOCKED_S:
        return False
    return (heartbeat.issued if heartbeat.waits is not None else graph.issued[member]).get(group, 0) >= seq


def _kind(hold: Hold) -> _Kind:
    issue = hold.wait.issue
    return issue.group, issue.seq, issue.op, hold.on_gpu


def _needs_one_of(wait: Wait, ranks: set[int]) -> bool:
    if wait.issue.op in _ROOTED:
        return bool(wait.absent) and ranks.issuperset(wait.absent)
    return not ranks.isdisjoint(wait.absent)


def _gone(graph: WaitGraph, rounds: int) -> set[int]:
    """The ranks that have finished. One that died has not, and one that is a world behind may yet join the next."""
    return {
        rank.rank
        for rank in graph.ranks
        if rank.succeeded
        or (
            rank.has_left
            and rank.died_at is None
            and rank.crash is None
            and not _has_threads(rank)
            and len(rank.journal.all(Joining)) >= rounds
        )
    }


def _has_exited(rank: RankEvidence) -> bool:
    return rank.succeeded and rank.is_recorded


def _has_threads(rank: RankEvidence) -> bool:
    return bool(rank.journal.heartbeat and rank.journal.heartbeat.threads)
