"""Which rank wrote each dump, and which dumps are of one job. A dump itself says neither."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.analysis.sources.dump_file import Dump, State
from ddp_lab.analysis.sources.reading import MOST_RANKS
from ddp_lab.core.errors import InvalidInput

WORLD = "0"  # torch's name for the default group
_CLOCKS_DIFFER_S = 5.0  # less than it takes to start a job again
_RANK = (re.compile(r"(?i).*rank[-_]?(\d{1,9})(?!\d)"), re.compile(r"(?:.*\D)?(\d{1,9})\D*$"))


@dataclass
class RankDump:
    path: Path
    rank: int
    family: str  # its path without the rank, as all that one job wrote into one folder have it
    dump: Dump

    @property
    def world_size(self) -> int | None:
        return len(members_in(self.dump.groups.get(WORLD, ""))) or None


@functools.lru_cache(maxsize=2**14)
def members_in(text: str) -> list[int]:
    members = [int(rank) for rank in re.findall(r"\d{1,9}", text)]
    if members and max(len(members) - 1, *members) >= MOST_RANKS:
        raise InvalidInput(f"it names more than {MOST_RANKS} ranks")
    return members


def with_rank(path: Path, dump: Dump) -> RankDump:
    for named in (path, path.parent):
        if (found := _RANK[0].match(named.name) or _RANK[1].match(named.name)) and int(found[1]) < MOST_RANKS:
            rank, rest = int(found[1]), named.name[: found.start(1)] + named.name[found.end(1) :]
            if any(members and rank not in members for members in map(members_in, dump.groups.values())):
                raise InvalidInput(f"by its name it is of rank {rank}, which is not in the groups that it lists")
            return RankDump(path, rank, f"{named.parent}/{rest}/{path.relative_to(named)}", dump)
    raise InvalidInput("its name does not end with its rank, as in trace_3")


def by_job(dumps: list[RankDump]) -> list[list[RankDump]]:
    """Oldest first. A rank that writes no dump leaves an earlier job's in place, under the same name."""
    jobs = []
    for period in _by_period([each for each in dumps if each.dump.time]):
        usual = next(filter(None, (each.world_size for each in period)), None)
        for job in _split(period, lambda each: each.world_size or usual):  # noqa: B023
            has_twins = len({each.rank for each in job}) < len(job)
            jobs += _split(job, lambda each: each.family) if has_twins else [job]
    for empty in (each for each in dumps if not each.dump.time):  # as of a rank with nothing open, if only that is kept
        homes = [job for job in reversed(jobs) if _has_room(job, empty)]
        if home := next((job for job in homes if job[0].family == empty.family), homes[0] if homes else None):
            home.append(empty)
        else:
            jobs.insert(0, [empty])
    return jobs


def _by_period(dumps: list[RankDump]) -> list[list[RankDump]]:
    """The ranks of one job were busy at the same time."""
    periods: list[list[RankDump]] = []
    until = 0.0
    for each in sorted(dumps, key=lambda each: each.dump.time[0]):
        if not periods or each.dump.time[0] > until:
            periods.append([])
        periods[-1].append(each)
        # Where it lists only what is open, that may have waited for the others up to its timeout.
        has_history = State.COMPLETED in each.dump.state or State.RETIRED in each.dump.state
        until = max(until, each.dump.active_until + _CLOCKS_DIFFER_S + (0 if has_history else each.dump.timeout_s))
    return periods


def _split(dumps: Iterable[RankDump], key: Callable[[RankDump], Hashable]) -> list[list[RankDump]]:
    parts = defaultdict(list)
    for each in dumps:
        parts[key(each)].append(each)
    return list(parts.values())


def _has_room(job: list[RankDump], empty: RankDump) -> bool:
    return job[0].world_size == empty.world_size and all(each.rank != empty.rank for each in job)
