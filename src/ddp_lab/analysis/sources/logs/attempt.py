"""What a log says of one attempt of a job, before it is known which rank each process was."""

from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

from ddp_lab.analysis.sources.logs.lines import Line, Origin
from ddp_lab.analysis.sources.logs.tracebacks import Traceback

_APART_S = 2 * 3600  # the ranks of one job may fail a long timeout apart


class Death(NamedTuple):
    """A launcher's word that a process has ended."""

    line: Line
    who: Origin
    order: int
    code: int  # negative: ended by that signal
    pid: int | None = None
    host: str | None = None
    is_first: bool = True  # False: the launcher does not say that it ended before the others


class Collective(NamedTuple):
    """One that a rank did not get through."""

    line: Line
    order: int
    group: str | None
    seq: int
    op: str
    size: str
    stack: list[tuple[str, int]]  # from the innermost frame


class Stop(NamedTuple):
    """Processes were told to end. What they write from then on follows from that."""

    line: Line
    order: int
    by: Literal["scheduler", "srun", "signal"]
    reason: str = ""


@dataclass
class Attempt:
    files: dict[str, None] = field(default_factory=dict)
    # What holds once for an attempt, such as a rank's process id. Two values for one key are two attempts.
    marks: dict[Hashable, Hashable] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)  # of its first failure in each part, in no known year or zone
    speakers: dict[Origin, None] = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)  # of groups, so the world is at least as large
    places: dict[tuple[int, int], tuple[str, int]] = field(default_factory=dict)  # group's size and rank: host, pid
    agents: set[Origin] = field(default_factory=set)  # the nodes on which torchrun spoke
    tracebacks: list[Traceback] = field(default_factory=list)
    aborts: list[tuple[Line, int]] = field(default_factory=list)  # uncaught C++ exceptions, and their order
    fatal_stacks: list[list[Line]] = field(default_factory=list)  # faulthandler's
    deaths: dict[Hashable, Death] = field(default_factory=dict)
    signalled: dict[tuple[Origin, int], bool] = field(default_factory=dict)  # by torchrun; True: then also killed
    stops: dict[Origin, Stop] = field(default_factory=dict)
    collectives: dict[tuple[int, str | None], Collective] = field(default_factory=dict)  # by rank and group
    counts: dict[int, tuple[Line, int, int]] = field(default_factory=dict)  # enqueued and completed in the world
    failed_hosts: dict[str, Line] = field(default_factory=dict)
    memory_kills: dict[Origin | int, Line] = field(default_factory=dict)  # by the task or the process id
    xids: dict[tuple[int, int | None], Line] = field(default_factory=dict)  # by their code and the process id
    asserts: dict[Origin, Line] = field(default_factory=dict)  # of a GPU's kernel
    last_words: list[Line] = field(default_factory=list)  # they show that a process died, and not which rank
    hides_repeats: bool = False  # Ray prints only some of the lines that differ in nothing but numbers
    went_on: bool = False  # training was seen after it had failed

    @property
    def has_failed(self) -> bool:
        return bool(self.deaths or self.stops or self.collectives or self.aborts)

    def admits(self, other: "Attempt") -> bool:
        is_apart = self.times and other.times and abs(self.times[0] - other.times[0]) > _APART_S
        return not is_apart and all(self.marks.get(key, value) == value for key, value in other.marks.items())

    def absorb(self, other: "Attempt") -> None:
        for name in (each.name for each in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, list):
                mine.extend(theirs)
            elif isinstance(mine, dict | set):
                mine.update(theirs)
        self.went_on |= other.went_on
        self.hides_repeats |= other.hides_repeats
