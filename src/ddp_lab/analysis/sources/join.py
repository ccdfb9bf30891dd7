"""Joins what the sources say of one attempt into the one Evidence."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from ddp_lab.analysis.sources.reading import UNNAMED, Reading
from ddp_lab.core.runs.events import Crash, Done, Group, Issue, Unreduced
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.journal import Journal
from ddp_lab.core.runs.records import Ending

_DAY_S = 24 * 3600  # a log gives its time in no known zone


def by_attempt(logs: Sequence[Reading], dumps: Sequence[Reading], live: Sequence[Reading] = ()) -> list[list[Reading]]:
    """Newest first, each in the order in which `join` takes it. What fits no log stays apart, after the logs."""
    attempts = [[log] for log in reversed(logs)]
    for dump in reversed(dumps):
        if free := next((each for each in attempts[: len(logs)] if len(each) == 1 and _fits(dump, each[0])), None):
            free.insert(0, dump)
        else:
            attempts.append([dump])
    if live:  # a job that runs has not ended, so it can only be an attempt that has not either
        is_open = bool(attempts) and not any(rank.exit for each in attempts[0] for rank in each.ranks.values())
        attempts[: int(is_open)] = [[*live, *(attempts[0] if is_open else ())]]
    return attempts


def _fits(dump: Reading, log: Reading) -> bool:
    """Dumps stay where they are until the next job that hangs, so those at hand may be any earlier job's."""
    if (log.world_size or 0) > (dump.world_size or 0):
        return False
    if log.time and dump.time and 0 < dump.time < 1e11:
        year_less = datetime.fromtimestamp(dump.time, UTC).replace(year=2000).timestamp()
        if _DAY_S < abs(year_less - log.time) < 364 * _DAY_S:
            return False
    for number in log.ranks.keys() & dump.ranks.keys():
        journal = dump.ranks[number].journal
        for stuck in (
            issue for issue in log.ranks[number].journal.all(Issue) if issue.group == "0" and issue.dtype == ""
        ):
            issued = any(issue.group == "0" and issue.seq == stuck.seq for issue in reversed(journal.all(Issue)))
            if not issued or any(done.group == "0" and done.seq > stuck.seq for done in journal.all(Done)):
                return False
    # A rank dumps when a collective fails. If one died and no other noticed, none did.
    has_died = log.unplaced or any(rank.died_at is not None for rank in log.ranks.values())
    return not has_died or any(rank.journal.all(Issue) for rank in log.ranks.values())


def join(readings: Sequence[Reading]) -> Evidence:
    """Later readings fill the gaps of earlier ones."""
    size = max(max(each.world_size or 1, max(each.ranks, default=0) + 1) for each in readings)
    # Two sources describe one collective differently, which would look like a mismatch. So only one tells of them.
    teller = next(
        (each for each in readings if any(rank.journal.all(Issue) for rank in each.ranks.values())), readings[0]
    )
    others = [each for each in readings if each is not teller]
    ranks = [
        _join_rank(teller.ranks.get(number), [each.ranks[number] for each in others if number in each.ranks], number)
        for number in range(size)
    ]
    return Evidence(ranks, _ending(readings), unplaced=[crash for each in readings for crash in each.unplaced])


def _join_rank(told: RankEvidence | None, others: list[RankEvidence], number: int) -> RankEvidence:
    rank = told or RankEvidence(number)
    records = dict(rank.journal.records)
    journal = replace(rank.journal, records=records)
    for other in others:
        if not rank.is_recorded and other.is_recorded:
            kept = {kind: found for kind, found in other.journal.records.items() if kind not in (Issue, Done, Group)}
            journal = Journal(records := kept | records, journal.heartbeat, journal.stack, whole=other.journal.whole)
        records |= {kind: other.journal.all(kind) for kind in (Crash, Unreduced) if not records.get(kind)}
        records[Issue] = [*journal.all(Issue), *(each for each in other.journal.all(Issue) if each.group == UNNAMED)]
        journal.stack, journal.paused = journal.stack or other.journal.stack, journal.paused or other.journal.paused
        if (theirs := other.journal.heartbeat) and (theirs.where or theirs.blocked):
            journal.heartbeat = theirs._replace(issued=journal.heartbeat.issued if journal.heartbeat else {})
        host = rank.host or other.host
        rank = replace(rank, journal=journal, exit=rank.exit or other.exit, env={"host": host} if host else {})
    return rank


def _ending(readings: Sequence[Reading]) -> Ending | None:
    endings = [each.ending for each in readings if each.ending]
    if not endings:
        return None
    ending = endings[-1]
    if not any(each.reason == "hung" for each in endings):
        return ending
    # A job that hung until its time was up needs a remedy other than more time.
    is_for_a_node = any(each.hosts for each in readings)
    return replace(ending, reason="hung", scheduler=ending.scheduler if is_for_a_node else None)
