"""Who is in which group, and who waits for whom. The rules about collectives share this."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ddp_lab.runs.events import Done, Group, Issue
from ddp_lab.runs.evidence import Evidence, RankEvidence

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exit|ncclRemoteError", re.IGNORECASE)
_COMMUNICATION = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|timed out|monitoredBarrier", re.IGNORECASE)
_IN_A_COLLECTIVE = re.compile(r"torch/distributed|ddp_lab/ops/")
_WATCHDOG_IDLE_S = 2.0


@dataclass(frozen=True)
class Wait:
    """A collective that a rank entered and that was not seen to end."""

    issue: Issue
    absent: tuple[int, ...]  # the members that have not entered it
    blocks: bool  # the rank cannot go on without it


class Scene:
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
        source, destination = channel.split(">")
        # A receive from any source takes sends out of turn, so none to that rank can be paired.
        if f"{group}/*>{destination}" in self._all_groups or max(int(source), int(destination)) >= len(ranks):
            return []
        return [ranks[int(source)], ranks[int(destination)]]

    @cached_property
    def issued(self) -> list[dict[str, int]]:
        """For each rank, the last seq in each group."""
        result = []
        for rank in self.ranks:
            last = {issue.group: issue.seq for issue in rank.journal.all(Issue)}
            if pulse := rank.journal.pulse:  # it also knows groups that were last used before the window
                last = pulse.issued | {group: max(seq, pulse.issued.get(group, 0)) for group, seq in last.items()}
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
            group in self.issued[member] or rank.journal.whole or rank.journal.pulse is not None
        )

    @cached_property
    def waits(self) -> dict[int, Wait]:
        """The wait that matters most, of each rank that has one."""
        waits = {}
        for rank in self.ranks:
            if rank.is_recorded and not rank.succeeded and (own := self._waits_of(rank)):
                waits[rank.rank] = min(own, key=lambda wait: (not wait.blocks, not wait.absent, wait.issue.time))
        return waits

    def _waits_of(self, rank: RankEvidence) -> list[Wait]:
        ended: dict[str, int] = defaultdict(int)
        for done in rank.journal.all(Done):
            ended[done.group] = done.seq
        has_failed = self.failed_to_communicate(rank)
        unconfirmed = _unconfirmed(rank) if has_failed else set()
        open_issues: dict[str, list[Issue]] = defaultdict(list)
        for issue in rank.journal.all(Issue):
            if issue.seq > ended[issue.group] or (unconfirmed and (issue.group, issue.seq) in unconfirmed):
                open_issues[issue.group].append(issue)
        pulse, waits = rank.journal.pulse, []
        in_torch = bool(pulse and pulse.blocked) or has_failed
        for group, issues in open_issues.items():
            # One that all have entered may only seem open, since its end is noticed late.
            issue = next((issue for issue in issues if self.absent(group, issue.seq)), issues[0])
            blocks = in_torch or any(later.role != "async" for later in issues if later.seq >= issue.seq)
            waits.append(Wait(issue, self.absent(group, issue.seq), blocks and not is_unresponsive(rank)))
        return waits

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
            return bool(_LOST_PEER.search(rank.crash.error) or _COMMUNICATION.search(rank.crash.error))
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


def _unconfirmed(rank: RankEvidence) -> set[tuple[str, int]]:
    """The last step's asynchronous collectives without a Done of their own.

    One may have failed although a later one succeeded: a broadcast needs no rank but its root.
    """
    issues = rank.journal.all(Issue)
    started = {(issue.group, issue.seq) for issue in issues if issue.role == "async" and issue.step == issues[-1].step}
    return started.difference((done.group, done.seq) for done in rank.journal.all(Done))


def is_unresponsive(rank: RankEvidence) -> bool:
    """Stopped by a signal, or so stuck that not even its heartbeat runs."""
    return rank.died_at is None and (rank.journal.paused or bool(rank.journal.stack))
