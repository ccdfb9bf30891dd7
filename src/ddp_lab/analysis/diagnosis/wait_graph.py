"""Who is in which group, and who waits for whom. The rules about collectives share this."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ddp_lab.core.runs.events import Blocked, Done, Group, Heartbeat, Held, Issue, StepEnd
from ddp_lab.core.runs.evidence import Evidence, RankEvidence

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exit|ncclRemoteError", re.IGNORECASE)
_COMMUNICATION = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|timed out|monitoredBarrier", re.IGNORECASE)
_REFUSED = re.compile(r"not support|unsupported|Cannot use ReduceOp|invalid (\w+ )?tensor", re.IGNORECASE)
_IN_A_COLLECTIVE = re.compile(r"torch/distributed|ddp_lab/(distributed/ulysses|ops)/")  # format 1 has both
_WAITS_FOR_ALL_STREAMS = re.compile(r"torch/(cuda|accelerator)/__init__\.py:\d+ in synchronize$")
_CHANNEL = re.compile(r"(\d+)>(\d+)(:\d+)?")
_WATCHDOG_IDLE_S = 2.0


@dataclass(frozen=True)
class Wait:
    """A collective that a rank entered and that was not seen to end."""

    issue: Issue
    absent: tuple[int, ...]  # the members that have not entered it
    blocks: bool  # by all appearances, the rank cannot go on without it


@dataclass(frozen=True)
class Hold:
    """A wait that the rank's training thread is known to be blocked in."""

    wait: Wait
    oldest: Issue  # a GPU runs a group's collectives in order, so it stands in the oldest that is open
    on_gpu: bool = False
    holds: Held = "host"

    @property
    def holds_host(self) -> bool:
        return self.holds == "host"


class WaitGraph:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.ranks = evidence, evidence.ranks
        self._world = list(range(len(self.ranks)))
        self._groups = {group.name: group.ranks for rank in self.ranks for group in rank.journal.all(Group)}
        self._absent: dict[tuple[str, int], tuple[int, ...]] = {}

    def members(self, name: str) -> list[int]:
        """Empty where they are not known."""
        group, _, channel = name.partition("/")
        ranks = self._groups.get(group, [])
        ranks = self._world if ranks is None else [rank for rank in ranks if rank < len(self.ranks)]
        if not channel:
            return ranks
        pair = _CHANNEL.fullmatch(channel)
        # A receive from any source takes sends out of turn, so none to that rank can be paired.
        if not pair or f"{group}/*>{pair[2]}{pair[3] or ''}" in self._all_groups:
            return []
        source, destination = int(pair[1]), int(pair[2])
        return [ranks[source], ranks[destination]] if max(source, destination) < len(ranks) else []

    def groups_beside(self, name: str) -> list[str]:
        """A few that have as many members, and none of them in common."""
        own = set(self.members(name))
        groups = (other for other in self._groups if other in self._all_groups and "/" not in name)
        return [other for other in groups if len(ranks := self.members(other)) == len(own) and own.isdisjoint(ranks)][
            :16
        ]

    @cached_property
    def issued(self) -> list[dict[str, int]]:
        """For each rank, the last seq in each group."""
        result = []
        for rank in self.ranks:
            last = {issue.group: issue.seq for issue in rank.journal.all(Issue)}
            if heartbeat := rank.journal.heartbeat:  # it also knows groups that were last used before the window
                last = heartbeat.issued | {
                    group: max(seq, heartbeat.issued.get(group, 0)) for group, seq in last.items()
                }
            result.append(last)
        return result

    @cached_property
    def _all_groups(self) -> set[str]:
        return {group for issued in self.issued for group in issued}

    def absent(self, group: str, seq: int) -> tuple[int, ...]:
        if (group, seq) not in self._absent:
            self._absent[group, seq] = tuple(
                member
                for member in self.members(group)
                if self.issued[member].get(group, 0) < seq and self._can_tell(member, group)
            )
        return self._absent[group, seq]

    def _can_tell(self, member: int, group: str) -> bool:
        rank = self.ranks[member]
        return rank.is_recorded and (
            group in self.issued[member] or rank.journal.whole or rank.journal.heartbeat is not None
        )

    @cached_property
    def waits(self) -> dict[int, Wait]:
        """The wait that matters most, of each rank that has one."""
        waits = {}
        for rank in self.open:
            if own := [hold.wait for hold in self.holds.get(rank, ())] or self._apparent_waits(self.ranks[rank]):
                waits[rank] = _foremost(own)
        return waits

    @cached_property
    def holds(self) -> dict[int, list[Hold]]:
        """Of each living rank whose training thread is blocked."""
        alive = (self.ranks[rank] for rank in self.open if self.ranks[rank].died_at is None)
        return {rank.rank: holds for rank in alive if not is_unresponsive(rank) and (holds := self._holds_of(rank))}

    @cached_property
    def open(self) -> dict[int, dict[str, list[Issue]]]:
        """For each rank and group, the collectives that were not seen to end."""
        result: dict[int, dict[str, list[Issue]]] = defaultdict(dict)
        for rank in (rank for rank in self.ranks if rank.is_recorded and not rank.succeeded):
            ended = {done.group: done.seq for done in rank.journal.all(Done)}
            unconfirmed = _unconfirmed(rank) if self.failed_to_communicate(rank) else set()
            for issue in rank.journal.all(Issue):
                if issue.seq > ended.get(issue.group, 0) or (unconfirmed and (issue.group, issue.seq) in unconfirmed):
                    result[rank.rank].setdefault(issue.group, []).append(issue)
        return dict(result)

    def _holds_of(self, rank: RankEvidence) -> list[Hold]:
        heartbeat = rank.journal.heartbeat
        if heartbeat is None:
            return []
        if heartbeat.waits is None:  # the journal's own word is lacking
            wait = _foremost(self._apparent_waits(rank))
            return [Hold(wait, wait.issue)] if wait.blocks else []
        holds = []
        for blocked in map(Blocked._make, heartbeat.waits):
            issues = [issue for issue in self.open[rank.rank].get(blocked.group, ()) if issue.seq <= blocked.seq]
            if issues and issues[-1].seq == blocked.seq:
                issues = issues if blocked.on_gpu else issues[-1:]
                holds.append(Hold(self._wait_in(issues, True), issues[0], blocked.on_gpu, blocked.holds))
            elif blocked.holds == "host":  # it has ended since the heartbeat
                return []
        return holds

    def _apparent_waits(self, rank: RankEvidence) -> list[Wait]:
        """Good enough to say who is awaited, also of a rank that has died, but not to stop a job."""
        heartbeat, waits = rank.journal.heartbeat, []
        is_blocked = heartbeat is not None and (heartbeat.blocked or _synchronises(heartbeat))
        in_torch = is_blocked or self.failed_to_communicate(rank)
        for issues in self.open[rank.rank].values():
            first = self._wait_in(issues, False).issue
            blocks = in_torch or any(
                not later.is_async and later.thread is None for later in issues if later.seq >= first.seq
            )
            waits.append(self._wait_in([first], blocks and not is_unresponsive(rank)))
        return waits

    def _wait_in(self, issues: list[Issue], blocks: bool) -> Wait:
        # One that all have entered may only seem open, since its end is noticed late.
        issue = next((issue for issue in issues if self.absent(issue.group, issue.seq)), issues[0])
        return Wait(issue, self.absent(issue.group, issue.seq), blocks)

    def earlier_shift(self, group: str, seq: int) -> list[str]:
        """An extra collective that looks like the next one is paired with it, and the ranks collide only later."""
        lines: dict[int, dict[str | None, Issue]] = defaultdict(dict)
        for member in [] if "/" in group else self.members(group)[:64]:
            for issue in self.ranks[member].journal.all(Issue):
                if issue.group == group and issue.seq < seq:
                    lines[issue.seq].setdefault(issue.where, issue)
        first = min((number for number, places in lines.items() if len(places) > 1), default=None)
        if first is None:
            return []
        step, places = min(issue.step for issue in lines[first].values()), " with ".join(map(str, lines[first]))
        return [f"it may have begun at step {step}, where the ranks first paired different lines: {places}"]

    @staticmethod
    def failed_to_communicate(rank: RankEvidence) -> bool:
        if rank.crash is not None:
            error = rank.crash.error  # a backend also names itself when it refuses a call
            return bool(_LOST_PEER.search(error) or (_COMMUNICATION.search(error) and not _REFUSED.search(error)))
        # NCCL's watchdog aborts a rank that has waited too long.
        return bool(rank.exit and rank.exit.code == -signal.SIGABRT and rank.idle_s >= _WATCHDOG_IDLE_S)

    def is_victim(self, rank: RankEvidence) -> bool:
        """It failed only because a collective or the rendezvous did."""
        in_distributed = (
            rank.rank in self.waits
            or rank.is_joining
            or (rank.crash is not None and _IN_A_COLLECTIVE.search(rank.crash.traceback) is not None)
        )
        return in_distributed and self.failed_to_communicate(rank)

    @cached_property
    def victims(self) -> list[RankEvidence]:
        return [rank for rank in self.ranks if self.is_victim(rank)]

    @cached_property
    def peer_was_lost(self) -> bool:
        """The victims were cut off, rather than tired of waiting."""
        return bool(self.victims) and all(rank.crash and _LOST_PEER.search(rank.crash.error) for rank in self.victims)


def _foremost(waits: list[Wait]) -> Wait:
    return min(waits, key=lambda wait: (not wait.blocks, not wait.absent, wait.issue.time))


def _synchronises(heartbeat: Heartbeat) -> bool:
    """Then it waits for its asynchronous collectives too, though it has called no `wait`."""
    return bool(heartbeat.stack and _WAITS_FOR_ALL_STREAMS.search(heartbeat.stack[-1]))


def _unconfirmed(rank: RankEvidence) -> set[tuple[str, int]]:
    """The last step's asynchronous collectives without a Done of their own.

    One may have failed although a later one succeeded: a broadcast needs no rank but its root.
    """
    issues = rank.journal.all(Issue)
    started = {(issue.group, issue.seq) for issue in issues if issue.is_async and issue.step == issues[-1].step}
    return started.difference((done.group, done.seq) for done in rank.journal.all(Done))


def is_stage(rank: RankEvidence) -> bool:
    """Of a pipeline."""
    last = rank.journal.last(StepEnd)
    return last is not None and last.stage is not None


def is_unresponsive(rank: RankEvidence) -> bool:
    """Stopped by a signal, or so stuck that not even its heartbeat runs."""
    return rank.died_at is None and (rank.journal.paused or bool(rank.journal.stack))
