"""Flight-recorder dumps as evidence: each rank's collectives, numbered so that they align with its peers'."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ddp_lab.analysis.sources.dump_file import Call, State, is_dump
from ddp_lab.analysis.sources.dump_jobs import WORLD, RankDump, by_job, members_in, with_rank
from ddp_lab.analysis.sources.reading import Reading
from ddp_lab.analysis.sources.sandbox import parse_dumps
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.events import Done, Group, Heartbeat, Issue, Process
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.journal import Journal
from ddp_lab.core.runs.records import Ending

__all__ = ["is_dump", "read_dumps"]

_NEED_ALL = ("all_", "reduce_scatter", "barrier")  # no member completes one of these before all have entered it
_MOST_REFUSALS = 5
_MOST_CALLS_A_STEP = 1000  # in one group
_AT_WORK_S = 1.0  # a rank that dumps this soon after a call was not tired of waiting


def read_dumps(paths: Sequence[Path]) -> list[Reading]:
    """One reading for each job, oldest first."""
    dumps, refusals = [], []
    for path, dump in parse_dumps(paths).items():
        try:
            if isinstance(dump, str):
                raise InvalidInput(dump)
            dumps.append(with_rank(path, dump))
        except InvalidInput as error:
            refusals.append(f"{path} was not read as a flight-recorder dump: {error}.")
    if len(refusals) > _MOST_REFUSALS:
        refusals[_MOST_REFUSALS:] = [f"Nor were {len(refusals) - _MOST_REFUSALS} more."]
    if not dumps:
        raise InvalidInput("\n".join(refusals))
    readings = [_Job(job).reading() for job in by_job(dumps)]
    readings[-1].notes += refusals
    return readings


@dataclass
class _Rank:
    source: RankDump
    issues: list[Issue] = field(default_factory=list)
    states: bytearray = field(default_factory=bytearray)
    issued: dict[str, int] = field(default_factory=dict)  # the last seq in each group
    completed: dict[str, int] = field(default_factory=dict)
    is_torn: bool = False

    @property
    def is_idle(self) -> bool:
        return self.issued == self.completed

    @functools.cached_property
    def habits(self) -> set[tuple[str, str]]:
        return set(map(_habit, self.issues))

    def pending(self) -> list[tuple[Issue, int]]:
        """What was not seen to complete, with its state."""
        if self.is_idle:
            return []
        start = len(self.states) - len(self.states.lstrip(bytes([State.COMPLETED])))
        pairs = zip(self.issues[start:], self.states[start:], strict=True)
        return [(issue, state) for issue, state in pairs if issue.seq > self.completed.get(issue.group, 0)]


class _Job:
    def __init__(self, dumps: list[RankDump]) -> None:
        self._is_whole = all(each.dump.is_whole or not each.dump.time for each in dumps)
        self._members: dict[str, list[int]] = {}
        self._notes: list[str] = []
        self._shared: dict[tuple[str, Call], dict[int, Issue]] = defaultdict(dict)
        self._ranks = {each.rank: self._rank_of(each) for each in sorted(dumps, key=lambda each: each.rank)}
        self._world_size = next(filter(None, (each.world_size for each in dumps)), None)
        self._find_unlisted_members()

    def reading(self) -> Reading:
        if torn := [number for number, rank in self._ranks.items() if rank.is_torn]:
            self._notes.append(f"The dumps do not show whether {ranks_phrase(torn)} waited in a send or a receive.")
        was_moving = self._was_moving(self._set_aside_outdated())
        self._settle_retired()
        idle = {number for number, rank in self._ranks.items() if rank.is_idle and rank.source.dump.on_gpu}
        self._doubt_devices()
        self._doubt_the_idle(idle)
        is_hung = not was_moving and not all(rank.is_idle for rank in self._ranks.values())
        sources = [rank.source for rank in self._ranks.values()]
        time = max(each.dump.active_until for each in sources) or None
        if missing := set(range(self._world_size or 0)) - self._ranks.keys():
            self._notes.append(f"There is no dump of {ranks_phrase(missing)}.")
        ranks = {number: self._evidence(rank, time or 0.0) for number, rank in self._ranks.items()}
        ranks[min(ranks)].journal.records[Group] = [Group(*item) for item in self._members.items()]
        return Reading(
            f"the dumps in {os.path.commonpath([each.path.absolute().parent for each in sources])}",
            ranks,
            self._world_size or max([*ranks, *(max(members) for members in self._members.values())]) + 1,
            Ending(time or 0.0, "hung") if is_hung else None,
            time,
            self._notes,
            {each.rank: str(each.path) for each in sources},
        )

    def _rank_of(self, source: RankDump) -> _Rank:
        dump, rank = source.dump, _Rank(source, is_torn=source.dump.omits_messages)
        names = {name: self._name(name, members_in(ranks)) for name, ranks in dump.groups.items()}
        forms = []
        for call in dump.calls:
            group = names.get(call.group, call.group) + call.channel
            if call.channel and not (self._is_whole and dump.on_gpu):  # gloo's tags are not told
                call = call._replace(shape="", dtype="")  # which message it pairs with is not certain
            forms.append((group, call, self._shared[group, call]))
        issued, completed = rank.issued, rank.completed
        for number, seq, time, state in zip(dump.call, dump.seq, dump.time, dump.state, strict=True):
            group, call, shared = forms[number]
            if call.channel:
                # A dump does not count each channel. Without its beginning, the open sends meet the open receives.
                if not self._is_whole and state >= State.COMPLETED:
                    rank.is_torn |= state == State.RETIRED
                    continue
                seq = issued.get(group, 0) + 1
            issued[group] = seq
            if state != State.COMPLETED:
                issue = _issue(call, group, seq, time)
            else:
                completed[group] = seq
                issue = shared.get(seq) or shared.setdefault(seq, _issue(call, group, seq, time))  # one for all ranks
            rank.issues.append(issue)
            rank.states.append(state)
        return rank

    def _name(self, name: str, members: list[int]) -> str:
        """The groups that one split makes may share a name."""
        if members and self._members.setdefault(name, members) != members:
            name = f"{name} of rank {members[0]}"
            self._members[name] = members
        return name

    def _find_unlisted_members(self) -> None:
        """Older gloo lists none, so those that used a group stand in."""
        users = defaultdict(list)
        for number, rank in self._ranks.items():
            for group in rank.issued.keys() - self._members.keys():
                users[group].append(number)
        if WORLD in users:
            users[WORLD] = list(range(self._world_size or max(self._ranks) + 1))
        self._members |= {group: members for group, members in users.items() if "/" not in group}

    def _peers(self, group: str) -> list[_Rank]:
        name, _, channel = group.partition("/")
        members = self._members.get(name, [])
        if channel:
            ends = [int(end) for end in channel.split(">") if end.isdecimal() and int(end) < len(members)]
            members = [members[end] for end in ends]
        return [self._ranks[member] for member in members if member in self._ranks]

    def _set_aside_outdated(self) -> list[int]:
        """The ranks that went on after they dumped: a peer completed a collective that they do not list."""
        passed: dict[str, int] = defaultdict(int)
        for (group, call), completed in self._shared.items():
            if completed and call.op.startswith(_NEED_ALL):
                passed[group] = max(passed[group], *completed)
        outdated = [
            number
            for number, rank in self._ranks.items()
            if any(seq < passed[group] for group, seq in rank.issued.items())
        ]
        for number in outdated:
            self._ranks[number].is_torn = True
        if outdated:
            self._notes.append(f"The job went on after {ranks_phrase(outdated)} dumped.")
        return outdated

    def _settle_retired(self) -> None:
        """Some backends retire a failed call like any other. It has ended well only if all its members entered it."""

        @functools.cache
        def entered(group: str) -> int:
            known = (peer for peer in self._peers(group) if group in peer.issued or peer.source.dump.is_whole)
            return min((peer.issued.get(group, 0) for peer in known), default=0)

        for rank in self._ranks.values():
            for issue, state in rank.pending() if State.RETIRED in rank.states else ():
                if state == State.RETIRED and issue.seq <= entered(issue.group):
                    rank.completed[issue.group] = issue.seq

    def _doubt_devices(self) -> None:
        """A host queues collectives whatever its GPU does. Drop those that a failed or stuck GPU never reached."""
        pending = {number: rank.pending() for number, rank in self._ranks.items() if rank.source.dump.on_gpu}
        passed: dict[str, int] = defaultdict(int)  # by any member
        started = set()
        for own in pending.values():
            started |= {(issue.group, issue.seq) for issue, state in own if state == State.STARTED}
            for group, seq in {issue.group: issue.seq for issue, _ in reversed(own)}.items():
                passed[group] = max(passed[group], seq - 1)
        for number in pending:
            for group, seq in self._ranks[number].completed.items():
                passed[group] = max(passed[group], seq)
        for number, own in pending.items():
            ended = [issue for issue, _ in own if issue.op.startswith(_NEED_ALL) and issue.seq <= passed[issue.group]]
            # A peer can complete one collective that this rank is still in, but the next only after this rank has.
            if max(Counter(issue.group for issue in ended).values(), default=0) > 1:
                self._stop_at(self._ranks[number], ended[-1].time)
                self._notes.append(
                    f"Rank {number}'s GPU stopped reporting, as after a CUDA error: its peers completed "
                    f"{len(ended)} collectives that it still lists as open."
                )
            elif own and (own[0][0].group, own[0][0].seq) in started and all(s == State.QUEUED for _, s in own):
                self._stop_at(self._ranks[number], own[0][0].time - 1e-6)
                self._notes.append(f"Rank {number}'s GPU never started a collective that its peers' GPUs did.")

    def _doubt_the_idle(self, idle: set[int]) -> None:
        """NCCL makes a communicator in the first call of a group or a pair, which is recorded only once all have come.

        So a rank with nothing open may wait there, if there is another rank that does not wait in a recorded call.
        """
        suspects = [number for number, rank in self._ranks.items() if rank.is_idle or rank.is_torn]
        missing = max((self._world_size or 0) - len(self._ranks), 0)
        if not idle or len(suspects) + missing < 2 or len(suspects) == len(self._ranks):
            return
        if self._is_young() or self._awaits_a_new_call(idle):
            for number in idle:
                self._ranks[number].is_torn = True
            self._notes.append(
                f"The dumps list no open call of {ranks_phrase(idle)}. But the job was making calls for the first "
                "time, and a rank that waits to create an NCCL communicator lists none either. The log or "
                "`ddp-lab diagnose --pid` may tell the two apart."
            )
        elif len(idle) > 1:
            self._notes.append(
                f"The dumps list no open call of {ranks_phrase(idle)}. If these were about to use a group or exchange "
                "a message for the first time, one may only wait for another to create its NCCL communicator."
            )

    def _is_young(self) -> bool:
        """Whether some rank began to use a group or a pair in the later half of what it completed."""
        ranks = self._ranks.values()
        if not any(State.COMPLETED in rank.states or State.RETIRED in rank.states for rank in ranks):
            return max(seq for rank in ranks for seq in (0, *rank.issued.values())) < _MOST_CALLS_A_STEP
        halves = (rank.issues[(len(rank.issues) - len(rank.pending())) // 2 :] for rank in ranks)
        return any(issue.seq == 1 and self._is_counted(issue.group) for half in halves for issue in half)

    def _awaits_a_new_call(self, idle: set[int]) -> bool:
        """Whether one of these is awaited in a call that it has never made, as at the first checkpoint."""
        awaited = {(_habit(issue), issue.seq) for rank in self._ranks.values() for issue, _ in rank.pending()}
        last = dict(sorted(awaited))
        return any(
            peer.source.rank in idle and peer.issues and peer.issued.get(habit[0], 0) < seq and habit not in peer.habits
            for habit, seq in last.items()
            if self._is_counted(habit[0])
            for peer in self._peers(habit[0])
        )

    def _is_counted(self, group: str) -> bool:
        return self._is_whole or "/" not in group  # else a channel's earlier messages are not known

    @staticmethod
    def _stop_at(rank: _Rank, time: float) -> None:
        for issue, _ in reversed(rank.pending()):
            if issue.time > time:
                rank.issued[issue.group] = issue.seq - 1
        rank.issues = [issue for issue in rank.issues if issue.seq <= rank.issued[issue.group]]
        rank.completed = dict(rank.issued)

    def _was_moving(self, outdated: list[int]) -> bool:
        """Dumps can also be asked for at any time, and then some collective is always open."""
        sources = [rank.source for rank in self._ranks.values()]
        ages = [each.path.stat().st_mtime - each.dump.active_until for each in sources]
        were_prompt = len(sources) == self._world_size and all(0 <= age < _AT_WORK_S for age in ages)
        if were_prompt or 2 * len(outdated) >= len(sources):
            self._notes.append("The job was still at work when the dumps were written.")
            return True
        return False

    @staticmethod
    def _evidence(rank: _Rank, time: float) -> RankEvidence:
        records: dict[type, list[object]] = {
            Process: [Process(time, "", 0, True)],
            Issue: list(rank.issues),
            Done: [Done(time, group, seq, None) for group, seq in rank.completed.items()],
        }
        heartbeat = Heartbeat(time, 0, 0.0, -1, "setup", False, rank.issued, False)
        return RankEvidence(
            rank.source.rank, Journal(records, heartbeat, whole=rank.source.dump.is_whole, torn=rank.is_torn)
        )


def _habit(issue: Issue) -> tuple[str, str]:
    return issue.group, "" if "/" in issue.group else issue.op  # a send and its receive are one


def _issue(call: Call, group: str, seq: int, time: float) -> Issue:
    return Issue(time, group, seq, call.op, call.shape, call.dtype, "", call.role, -1, call.where)
