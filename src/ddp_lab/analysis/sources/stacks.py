"""A running job's stacks, and NCCL's counts of its collectives, as evidence."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.analysis.sources.reading import Reading
from ddp_lab.analysis.sources.snapshot import Member, RankSamples, Sample, Snapshot, is_snapshot, load_snapshot
from ddp_lab.core import frames
from ddp_lab.core.phrases import counted, name_some, ranks_phrase
from ddp_lab.core.runs.events import Group, Heartbeat, Issue, Left, Process
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.journal import Journal
from ddp_lab.core.runs.records import Ending, Exit

__all__ = ["is_snapshot", "read_snapshots", "reading_of"]

_NCCL_OPS = {"AllReduce": "all_reduce", "AllGather": "all_gather", "ReduceScatter": "reduce_scatter"}
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_SAME_LOOK_S = 120.0  # snapshots that lie further apart do not show one state of the job
_MOST_NOTES = 4


def read_snapshots(paths: Sequence[Path]) -> Reading:
    """Of the newest look, if the files hold several."""
    snapshots = {path: load_snapshot(path) for path in paths}
    newest = max(snapshots.values(), key=lambda snapshot: snapshot.time)
    own = {
        path: snapshot
        for path, snapshot in snapshots.items()
        if (snapshot.job, snapshot.world_size) == (newest.job, newest.world_size)
        and snapshot.time > newest.time - _SAME_LOOK_S
    }
    reading = reading_of(sorted(own.values(), key=lambda snapshot: snapshot.time))
    reading.citations = {rank.rank: str(path) for path, snapshot in own.items() for rank in snapshot.ranks}
    if older := [str(path) for path in snapshots if path not in own]:
        reading.notes.append(f"Set aside, as of another job or an earlier look: {name_some(older)}.")
    return reading


def reading_of(snapshots: Sequence[Snapshot]) -> Reading:
    """`snapshots` are of one job, the newest last."""
    time, size, seconds = snapshots[-1].time, snapshots[-1].world_size, snapshots[-1].seconds
    seen = {rank.rank: rank for snapshot in snapshots for rank in snapshot.ranks}
    hosts = {rank.rank: snapshot.host for snapshot in snapshots for rank in snapshot.ranks}
    exited = {rank: snapshot.host for snapshot in snapshots for rank in snapshot.exited if rank not in seen}
    nccl = _Counts(max((snapshot.communicators for snapshot in snapshots), key=len), seen, size, time)
    notes = list(dict.fromkeys(note for snapshot in snapshots for note in snapshot.notes))
    reading = Reading(f"the stacks on {name_some(sorted(set(hosts.values())))}", {}, size, None, time, notes)
    if elsewhere := set(range(size)) - seen.keys() - exited.keys():
        notes.append(f"The stacks of {ranks_phrase(elsewhere)} were not seen. Save each node's with --save.")

    sampled = [rank for rank in seen.values() if rank.samples]
    if any(snapshot.nccl_worked for snapshot in snapshots) or _has_moved(sampled):
        notes += [f"The job made progress during the {seconds:.0f} s that it was sampled.", *_slowest(sampled)]
    elif sampled or nccl.issues or any(rank.is_paused for rank in seen.values()):
        reading.ending = Ending(time, "hung")
        notes.append(
            f"Sampled for {seconds:.0f} s. A long checkpoint or evaluation looks the same: if in doubt, repeat."
        )
        notes += nccl.notes[:_MOST_NOTES]

    issues = (nccl.issues or _gloo_calls(sampled, size, time)) if reading.ending else {}
    waiting_at = {_where(_usual(rank)) for rank in sampled if _usual(rank).is_waiting or rank.rank in issues}
    for number in sorted(seen.keys() | exited.keys() | issues.keys()):
        rank, own = seen.get(number), issues.get(number, [])
        if own or number in exited or (rank and (rank.samples or rank.is_paused)):
            host = hosts.get(number) or exited.get(number) or nccl.hosts.get(number, "")
            journal = _journal(rank, own, nccl.issued[number], waiting_at - {None}, time)
            journal.records[Process] = [Process(time, host, rank.pid if rank else 0, True)]
            journal.records[Group] = [] if reading.ranks else [Group("0", None), *nccl.groups]
            reading.ranks[number] = RankEvidence(number, journal, exit=Exit(time, 0) if number in exited else None)
    for number in nccl.issued.keys() - reading.ranks.keys() if issues else ():  # only their counts are known
        heartbeat = Heartbeat(time, 0, 0.0, -1, "setup", False, nccl.issued[number], False)
        journal = Journal(heartbeat=heartbeat, whole=False)
        reading.ranks[number] = RankEvidence(number, journal, env={"host": nccl.hosts[number]})
    return reading


def _usual(rank: RankSamples) -> Sample:
    return rank.samples[0][0]


def _where(sample: Sample) -> str | None:
    return frames.nearest_line((file, line) for file, line, _ in sample.stack)


def _has_moved(ranks: list[RankSamples]) -> bool:
    """A rank that loops, as when it polls for a file, is no progress while another stands waiting."""
    if any(rank.gloo_worked for rank in ranks):
        return True
    if any(len(rank.samples) == 1 and _usual(rank).is_waiting for rank in ranks):
        return False
    return any(len(rank.samples) > 1 for rank in ranks)


def _slowest(ranks: list[RankSamples]) -> list[str]:
    """Too few samples to blame a rank, but enough for a hint."""
    busy = [rank for rank in ranks if 4 * _times(rank, waiting=True) < _times(rank, waiting=False)]
    idle = [rank for rank in ranks if _times(rank, waiting=True) > _times(rank, waiting=False)]
    if not busy or len(idle) < len(busy):
        return []
    places = Counter(_where(sample) for sample, times in busy[0].samples for _ in range(times))
    return [
        f"Most of that time {ranks_phrase(rank.rank for rank in idle)} waited while "
        f"{ranks_phrase(rank.rank for rank in busy)} worked, at {places.most_common(1)[0][0] or 'a line of torch'}."
    ]


def _times(rank: RankSamples, *, waiting: bool) -> int:
    return sum(times for sample, times in rank.samples if sample.is_waiting == waiting)


def _journal(
    rank: RankSamples | None, issues: list[Issue], issued: dict[str, int], waiting_at: set[str | None], time: float
) -> Journal:
    sample = _usual(rank) if rank and rank.samples else Sample((), 0, False)
    where = _where(sample)
    # One that stands at the line where another is known to wait does so too.
    is_blocked = sample.is_waiting or where in waiting_at
    stack = frames.describe_stack(sample.stack)
    heartbeat = Heartbeat(time, 0, 0.0, -1, "setup", False, issued, False, is_blocked, where, stack)
    records: dict[type, list[object]] = {Issue: list(issues)}
    if any(name == "destroy_process_group" for _, _, name in sample.stack):
        records[Left] = [Left(time, -1, where)]
    return Journal(records, heartbeat, paused=bool(rank and rank.is_paused), whole=False)


def _gloo_calls(ranks: list[RankSamples], world_size: int, time: float) -> dict[int, list[Issue]]:
    """On gloo a rank stands in its collective. With only one group, those of all ranks are paired with each other."""
    calls = {rank.rank: (_collective_in(_usual(rank)), _where(_usual(rank))) for rank in ranks if rank.gloo_groups == 1}
    ops = {op for op, _ in calls.values()}
    if len(calls) < world_size or "" in ops or len(ops) == 1:
        return {}
    return {rank: [Issue(time, "0", 1, op, "", "", "", "", -1, where)] for rank, (op, where) in calls.items()}


def _collective_in(sample: Sample) -> str:
    file, _, name = sample.stack[0] if sample.stack else ("", 0, "")
    if name == "_engine_run_backward":
        return "backward"
    return name if file.endswith("distributed_c10d.py") and name.startswith(_COLLECTIVES) else ""


class _Counts:
    """A rank that has launched more on a communicator than another member has waits for that member."""

    def __init__(self, communicators: list[list[Member]], seen: dict[int, RankSamples], size: int, time: float) -> None:
        self.groups: list[Group] = []
        self.issues: dict[int, list[Issue]] = {}
        self.issued: dict[int, dict[str, int]] = defaultdict(dict)
        self.hosts: dict[int, str] = {}
        self.notes: list[str] = []
        self._time = time
        ranks = _ranks_of_processes(communicators, seen, size)
        for number, members in enumerate(communicators):
            if members and all(member[:2] in ranks for member in members):
                self._add(f"nccl {number}", {ranks[member[:2]]: member for member in members})
        self.notes = list(dict.fromkeys(self.notes))

    def _add(self, group: str, members: dict[int, Member]) -> None:
        self.groups.append(Group(group, list(members)))
        self.hosts |= {rank: member.host for rank, member in members.items()}
        counts = {rank: Counter(member.counts) for rank, member in members.items() if member.counts is not None}
        ops = {op for own in counts.values() for op in own}
        shared = Counter({op: min(own[op] for own in counts.values()) for op in ops})
        ahead = {rank: more for rank, own in counts.items() if (more := own - shared)}
        # Ranks that are ahead by different amounts of the same calls have the first one in common.
        common = {op for op in ops if all(op in more for more in ahead.values())}
        for rank, member in members.items():
            self.issued[rank][group] = shared.total() + (rank in ahead)
            process = f"rank {rank} (process {member.pid} on {member.host})"
            if rank in ahead:
                op = min(common or ahead[rank])
                issue = Issue(
                    self._time, group, shared.total() + 1, _NCCL_OPS.get(op, op.lower()), "", "", "", "", -1, None
                )
                self.issues.setdefault(rank, []).append(issue)
            elif rank not in counts:
                self.notes.append(f"NCCL's RAS service has no answer from {process}.")
            elif ahead:
                behind = counted(max(more.total() for more in ahead.values()), "collective")
                self.notes.append(f"By NCCL's RAS service, {process} is {behind} behind in a group of {len(members)}.")


def _ranks_of_processes(
    communicators: list[list[Member]], seen: dict[int, RankSamples], world_size: int
) -> dict[tuple[str, int], int]:
    """NCCL knows only a rank's place in each communicator. Without one for the world, the process ids must tell."""
    for members in communicators:
        if len(members) == world_size:
            return {member[:2]: rank for rank, member in enumerate(members)}
    processes = {member[:2] for members in communicators for member in members}
    hosts_with = Counter(pid for _, pid in processes)
    ranks = {rank.pid: rank.rank for rank in seen.values()}
    return {(host, pid): ranks[pid] for host, pid in processes if pid in ranks and hosts_with[pid] == 1}
