"""Why ranks wait: rendezvous_failure, missing_collective, stall, transport_stall, and waits in a circle."""

from collections import Counter
from dataclasses import replace

from ddp_lab.analysis.diagnosis import deadlock
from ddp_lab.analysis.diagnosis.cluster import out_of_reach
from ddp_lab.analysis.diagnosis.frameworks import HANGS_AT_EXIT, framework
from ddp_lab.analysis.diagnosis.wait_graph import Wait, WaitGraph, is_stage, is_unresponsive
from ddp_lab.analysis.diagnosis.wording import at_line, at_step, collective, fold, minority, singled_out, subject
from ddp_lab.core import frames
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.events import GroupMade, Issue, Joined, Joining, Left, NewGroup
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.records import Finding

SUSPICIOUS_S = 10.0
_SUSPICIOUS_WHEN_INTERRUPTED_S = 3.0  # the user has just seen it hang
_ONE_ORDER = "Issue the collectives of overlapping groups in one order on all ranks."
_MORE_TIME = "If it was only busy, raise hang_timeout_s, or timeout_s if that ran out."


def proved(graph: WaitGraph) -> Finding | None:
    """A deadlock that no amount of waiting would end."""
    if deadlock.in_rendezvous(graph):
        return _rendezvous(graph, only_if_gone=True)
    stuck = deadlock.stuck_ranks(graph)
    return _missing(graph, stuck) or _circle(graph, stuck)


def unproved(graph: WaitGraph) -> Finding | None:
    """An error once the job has ended over it. Until then a suspicion, since a long pause can be healthy."""
    ending = graph.evidence.ending
    has_ended = bool(graph.victims) or (ending is not None and ending.reason == "hung")
    if not has_ended and not _seems_stuck(graph):
        return None
    waits = {rank: wait for rank, wait in graph.waits.items() if wait.blocks}
    finding = (
        out_of_reach(graph.evidence)
        or _rendezvous(graph, only_if_gone=True)
        or _missing(graph, waits)
        or (None if _awaited(graph) else _circle(graph, waits))  # a queued send can close a circle that holds nobody
        or _rendezvous(graph, only_if_gone=False)
        or _vanished(graph)
        or _skipped_group(graph)
        or _stall(graph)
        or _transport(graph)
        or _unheard(graph)
        or _idle(graph)
    )
    if finding is None or has_ended:
        return finding
    advice = (
        "Ignore this if it is a long checkpoint, download, compilation or evaluation. hang_timeout_s stops such a job."
    )
    return replace(finding, severity="warning", message=f"Suspected: {finding.message}", advice=advice)


def _seems_stuck(graph: WaitGraph) -> bool:
    ending = graph.evidence.ending
    if ending is not None and ending.reason != "interrupted":
        return False
    limit_s = SUSPICIOUS_S if ending is None else _SUSPICIOUS_WHEN_INTERRUPTED_S
    beats = [rank.journal.heartbeat for rank in _alive(graph) if not (is_unresponsive(rank) or rank.is_out_of_reach)]
    return bool(beats) and all(beat and beat.idle_s >= limit_s and not beat.patient for beat in beats)


def _alive(graph: WaitGraph) -> list[RankEvidence]:
    return [rank for rank in graph.ranks if not rank.succeeded and rank.died_at is None]


def _rendezvous(graph: WaitGraph, *, only_if_gone: bool) -> Finding | None:
    arrived = {rank.rank: joining for rank in graph.ranks if (joining := rank.journal.last(Joining))}
    # NCCL may connect only in the first collective, so a rank can have joined and still wait here.
    waiting = [rank for rank in graph.ranks if rank.is_joining or (rank.rank in graph.waits and rank.rank in arrived)]
    forming = any(rank.is_joining for rank in waiting)
    rounds = max((len(rank.journal.all(Joining)) for rank in waiting), default=0)
    late = [
        rank
        for rank in graph.ranks
        if len(rank.journal.all(Joining)) < rounds and (rank.is_recorded or (forming and not rank.journal.heartbeat))
    ]
    if only_if_gone:
        late = [rank for rank in late if rank.succeeded]
    if not late and (only_if_gone or not forming):
        return None
    sayings = {
        rank.rank: f"waits for {arrived[rank.rank].world_size} ranks at {arrived[rank.rank].address}"
        for rank in waiting
    }
    if not late:
        odd = minority({rank: (joining.address, joining.world_size) for rank, joining in arrived.items()})
        message = "Every rank called init_process_group, but the group never formed."
        advice = "Give all ranks the same address, port and world size, and check that they can reach that port."
        where = arrived[waiting[0].rank].where
        return Finding("rendezvous_failure", "error", message, advice, odd, where=where, evidence=fold(sayings))
    ranks = [rank.rank for rank in late]
    return Finding(
        "rendezvous_failure",
        "error",
        f"The process group never formed: {ranks_phrase(ranks)} did not arrive.",
        "Every rank must start and call init_process_group. See what their logs end with.",
        ranks,
        where=_position(late[0])[0],
        evidence=fold(sayings | {rank.rank: _doing(graph, rank) for rank in late}),
    )


def _missing(graph: WaitGraph, waits: dict[int, Wait]) -> Finding | None:
    def is_done(member: int) -> bool:
        return graph.ranks[member].succeeded or graph.ranks[member].has_left

    gone = sorted(filter(is_done, {member for absent in {wait.absent for wait in waits.values()} for member in absent}))
    if not gone:
        return None
    issue = next(wait.issue for wait in waits.values() if gone[0] in wait.absent)
    advice = "Call this collective on every rank of its group, or on none."
    if issue.is_frameworks or graph.ranks[gone[0]].step != issue.step:
        advice = framework(issue.framework).uneven_batches
    message = (
        f"{subject(gone)} finished without entering the {collective(issue)}, "
        f"which the others wait in at step {issue.step}."
    )
    finding = _waiting_in(graph, issue, "missing_collective", message, advice, gone)
    return replace(finding, evidence=finding.evidence + graph.earlier_shift(issue.group, issue.seq))


def _circle(graph: WaitGraph, stuck: dict[int, Wait]) -> Finding | None:
    """Each waits for another that waits too, in different groups or on different channels."""
    while True:
        held = {absent for absent in {wait.absent for wait in stuck.values()} if not stuck.keys().isdisjoint(absent)}
        awaited = {member for absent in held for member in absent}
        remaining = {rank: wait for rank, wait in stuck.items() if wait.absent in held and rank in awaited}
        if len(remaining) == len(stuck):
            break
        stuck = remaining
    if not stuck:
        return None
    odd = minority({rank: wait.issue.group for rank, wait in stuck.items()})
    issue = stuck[odd[0] if odd else min(stuck)].issue
    heartbeats = {rank: graph.ranks[rank].journal.heartbeat for rank in stuck}
    threads = {rank: f"also runs {beat.threads[0]}" for rank, beat in heartbeats.items() if beat and beat.threads}
    message = f"{subject(sorted(stuck))} wait for each other in different collectives."
    advice = f"{_ONE_ORDER} Let one side of an exchange send first."
    own = [wait.issue for rank, wait in sorted(stuck.items()) if not _is_training(graph.ranks[rank], wait.issue)]
    if 0 < len(own) < len(stuck):
        issue = own[0]
        advice = (
            f"If only some ranks reach the {collective(issue)}, as under `if rank == 0` or on one stage of a pipeline, "
            f"let all ranks of its group call it. {_ONE_ORDER}"
        )
    finding = _waiting_in(graph, issue, "collective_mismatch", message, advice, odd)
    return replace(finding, evidence=finding.evidence + fold(threads))


def _is_training(rank: RankEvidence, issue: Issue) -> bool:
    """It is a framework's collective, or a message between a pipeline's stages."""
    return issue.is_frameworks or ("/" in issue.group and is_stage(rank))


def _awaited(graph: WaitGraph) -> list[RankEvidence]:
    """The ranks that others wait for, and that wait for nobody themselves."""
    waiting = {rank for rank, wait in graph.waits.items() if wait.blocks}
    absences = {graph.waits[rank].absent for rank in waiting}
    for rank in waiting - graph.holds.keys():  # which of its open collectives holds it up is not known
        absences |= {graph.absent(group, issues[-1].seq) for group, issues in graph.open[rank].items()}
    return [graph.ranks[rank] for rank in sorted(set().union(*absences) - waiting)]


def _is_blocked(rank: RankEvidence) -> bool:
    return bool(rank.journal.heartbeat and rank.journal.heartbeat.blocked)


def _outside(graph: WaitGraph) -> list[RankEvidence]:
    """The ranks that wait for nobody, whether or not one waits for them."""
    alive = [rank for rank in _alive(graph) if rank.is_recorded and not (graph.is_victim(rank) or _is_blocked(rank))]
    return [rank for rank in alive if not (rank.rank in graph.waits and graph.waits[rank.rank].blocks)]


def _vanished(graph: WaitGraph) -> Finding | None:
    """Its peers lost their connection to it, and nothing recorded its end, as when a host goes down."""
    lost = [rank for rank in _awaited(graph) if rank.exit is None] if graph.peer_was_lost else []
    if not lost:
        return None
    ranks, step = [rank.rank for rank in lost], lost[0].step
    message = f"{subject(ranks)} disappeared{at_step(step)}, and left no record of why."
    advice = "Check that host's and the scheduler's logs."
    return Finding("crash", "error", message, advice, ranks, step=step, evidence=_everyone(graph))


def _skipped_group(graph: WaitGraph) -> Finding | None:
    """Groups are named by counting, so after one skipped new_group the ranks wait under different names."""
    calls = {rank.rank: rank.journal.all(NewGroup) for rank in graph.ranks if rank.is_recorded}
    is_forming = any(len(made) > len(graph.ranks[rank].journal.all(GroupMade)) for rank, made in calls.items())
    fewest = min(map(len, calls.values()), default=0)
    behind = [rank for rank, made in calls.items() if len(made) == fewest]

    def is_waiting(rank: int) -> bool:
        return _is_blocked(graph.ranks[rank]) or (rank in graph.waits and graph.waits[rank].blocks)

    # One that is not waiting itself may only be slow to get there.
    if not is_forming or len(behind) == len(calls) or not all(map(is_waiting, behind)):
        return None
    made = Counter(call.where for call in calls[behind[0]])
    where = next(iter(Counter(call.where for call in max(calls.values(), key=len)) - made))
    message = f"{subject(behind)} did not call the new_group{at_line(where)} that the others called."
    advice = "Call every new_group on all ranks, in one order, also on ranks that are not in it."
    return Finding("collective_mismatch", "error", message, advice, behind, where=where, evidence=_everyone(graph))


def _stall(graph: WaitGraph) -> Finding | None:
    alive, awaited = _alive(graph), _awaited(graph)
    # One that is blocked may itself wait, in a call of which there is no record.
    free = [rank for rank in awaited if not _is_blocked(rank) or is_unresponsive(rank)]
    if not free and len(awaited) == 1 and not _outside(graph):
        free = awaited
    culprits = [rank for rank in alive if rank.journal.paused] or free or list(filter(is_unresponsive, alive))
    return _stall_of(graph, culprits) if culprits else None


def _transport(graph: WaitGraph) -> Finding | None:
    waits = [wait for wait in graph.waits.values() if wait.blocks and not wait.absent]
    # Where a member's journal is missing, it may as well not have entered.
    waits = [
        wait for wait in waits if all(graph.ranks[member].is_recorded for member in graph.members(wait.issue.group))
    ]
    if not (waits := [wait for wait in waits[:64] if graph.members(wait.issue.group)]):
        return None
    issue = min((wait.issue for wait in waits), key=lambda issue: issue.seq)
    # A GPU's host runs ahead, so it can exit with collectives queued that its device never carries out.
    if gone := [member for member in graph.members(issue.group) if graph.ranks[member].succeeded]:
        message = f"{subject(gone)} exited before completing the {collective(issue)}, which the others wait in."
        advice = "End every rank with a barrier and destroy_process_group()."
        return _waiting_in(graph, issue, "missing_collective", message, advice, gone)
    if _queued_crosswise(graph):
        message = "The ranks queued the same collectives of overlapping groups in different orders."
        return _waiting_in(graph, issue, "collective_mismatch", message, _ONE_ORDER, [])
    message = f"All ranks entered the {collective(issue)} at step {issue.step}, and it never ended."
    advice = (
        "Check the network between the hosts (NCCL_DEBUG=INFO, the *_SOCKET_IFNAME variables), and each GPU's health."
    )
    return _waiting_in(graph, issue, "transport_stall", message, advice, [])


def _queued_crosswise(graph: WaitGraph) -> bool:
    """A GPU takes its collectives in turn, and each that is next on one stands behind another on some member's."""
    oldest = {rank: {issues[0][1:3]: issues[0].time for issues in own.values()} for rank, own in graph.open.items()}
    if any("/" in group for own in oldest.values() for group, _ in own):  # the messages of a batch run together
        return False
    next_on = {rank: min(own, key=own.__getitem__) for rank, own in oldest.items()}
    behind = {call for rank, own in oldest.items() for call in own if call != next_on[rank]}
    return behind.issuperset(next_on.values())


def _unheard(graph: WaitGraph) -> Finding | None:
    """All ranks but one are known to wait, and for nobody else. That one is blamed only if it is known to be behind.

    Otherwise it may have waited like the rest, and its record may only not have been given.
    """
    unknown = [rank for rank in graph.ranks if not rank.is_recorded]
    if len(unknown) != 1 or len(graph.ranks) < 3 or unknown[0].journal.records or _outside(graph):
        return None
    if unknown[0].succeeded or unknown[0].died_at is not None:
        return None
    rank, waits = unknown[0].rank, (wait for wait in graph.waits.values() if wait.blocks)
    issue = next((wait.issue for wait in waits if rank in graph.members(wait.issue.group)), None)
    if issue is None:
        return None
    if graph.issued[rank].get(issue.group, issue.seq) < issue.seq:
        message = f"Rank {rank} has not entered the {collective(issue)}, and all other ranks wait."
        advice = "Look at that rank's stack on its host."
        return Finding("stall", "error", message, advice, [rank], evidence=_everyone(graph))
    message = f"There is no record of rank {rank}. All other ranks wait, as in the {collective(issue)} that needs it."
    advice = (
        "Give that rank's dump or output too. If it wrote no dump, it was probably killed or frozen: see the end of "
        "its output, and its host's logs."
    )
    return Finding("stall", "error", message, advice, evidence=_everyone(graph))


def _idle(graph: WaitGraph) -> Finding | None:
    """No collective is open. Ranks inside torch.distributed, as in new_group, still wait for the others."""
    if outside := _outside(graph):
        finding = _stall_of(graph, outside)
        if len(outside) == sum(rank.is_recorded for rank in graph.ranks) < len(graph.ranks) and not graph.victims:
            return replace(finding, ranks=[])  # the unknown ones may do the same
        return finding
    if graph.victims:
        return None
    gone, blocked = [rank.rank for rank in graph.ranks if rank.succeeded], list(filter(_is_blocked, _alive(graph)))
    if 0 < len(gone) <= len(blocked):
        where = _position(blocked[0])[0]
        message = f"{subject(gone)} finished while the others wait{at_line(where)}."
        advice = "Give every rank the same number of batches, and end each with a barrier."
        return Finding("missing_collective", "error", message, advice, gone, where=where, evidence=_everyone(graph))
    message = "Nothing progresses, and the journals do not show who is awaited."
    return Finding("stall", "error", message, _MORE_TIME, evidence=_everyone(graph))


def _stall_of(graph: WaitGraph, culprits: list[RankEvidence]) -> Finding:
    first = culprits[0]
    ranks = singled_out([rank.rank for rank in culprits], len(graph.ranks))
    where, stack = _position(first)
    what, advice = "stopped making progress", f"Find what that line waits for. {_MORE_TIME}"
    if first.journal.paused:
        what, advice = "was stopped by a signal", "Find who sent SIGSTOP, such as a debugger or the scheduler."
    elif first.has_left:
        what, advice = "hangs on its way out", HANGS_AT_EXIT
    message = f"{subject(ranks) if ranks else 'Every rank'} {what}{at_step(first.step)}{at_line(where)}."
    evidence = _everyone(graph) + (
        [f"the stack of rank {first.rank}, innermost last:", *(f"  {line}" for line in stack)] if stack else []
    )
    return Finding("stall", "error", message, advice, ranks, step=first.step, where=where, evidence=evidence)


def _waiting_in(graph: WaitGraph, issue: Issue, kind: str, message: str, advice: str, ranks: list[int]) -> Finding:
    return Finding(kind, "error", message, advice, ranks, step=issue.step, where=issue.where, evidence=_everyone(graph))


def _position(rank: RankEvidence) -> tuple[str | None, list[str]]:
    """The line of the user's code that its main thread stands at, and the stack around that."""
    if dump := frames.parse_dump(rank.journal.stack):
        return frames.nearest_line((file, line) for file, line, _ in dump), frames.describe_stack(dump)
    heartbeat = rank.journal.heartbeat
    return (heartbeat.where, heartbeat.stack) if heartbeat and not rank.journal.paused else (None, [])


def _everyone(graph: WaitGraph) -> list[str]:
    return fold({rank.rank: _doing(graph, rank) for rank in graph.ranks})


def _doing(graph: WaitGraph, rank: RankEvidence) -> str:
    wait, left = graph.waits.get(rank.rank), rank.journal.last(Left)
    if wait and wait.blocks:
        return f"in the {collective(wait.issue)}{'' if wait.issue.where else at_line(_position(rank)[0])}" + (
            f", waiting for {ranks_phrase(wait.absent)}" if wait.absent else ""
        )
    if rank.succeeded or rank.has_left:
        after = f" after {rank.step} steps" if rank.step else ""
        return f"{'exited' if rank.succeeded else 'left the group'}{after}{at_line(left.where if left else None)}"
    if not rank.is_recorded:
        return "no journal"
    if rank.journal.paused:
        return "stopped by a signal"
    heartbeat, where = rank.journal.heartbeat, _position(rank)[0]
    if heartbeat and heartbeat.step < 0:  # seen from outside, where there are no steps or phases
        last = None if where else rank.journal.last(Issue)
        state = "waits for other ranks or its GPU" if heartbeat.blocked else "outside any collective"
        return f"{state}{at_line(where)}{f', after the {collective(last)}' if last else ''}"
    phase = heartbeat.phase if heartbeat and rank.journal.last(Joined) else "setup"
    state = "waits inside torch.distributed" if _is_blocked(rank) else "outside any collective"
    return f"{'holds the GIL' if is_unresponsive(rank) else state}, in phase '{phase}'{at_line(where)}"
