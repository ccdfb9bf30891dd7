"""Works out which rank each process of an attempt was, and how it fared."""

import signal
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ddp_lab.analysis.sources.logs.attempt import Attempt, Collective, Death, Stop
from ddp_lab.analysis.sources.logs.lines import Line, Origin
from ddp_lab.analysis.sources.logs.tracebacks import Traceback
from ddp_lab.analysis.sources.reading import MOST_RANKS

# A rank whose collective fails ends with one of these. So may one that is at fault.
_AMBIGUOUS_CODES = (1, -signal.SIGABRT)
_NO_FAILURES = ("KeyboardInterrupt", "ProcessExitedException", "ProcessRaisedException")  # the last two are mp.spawn's
_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)  # no launcher sends these


@dataclass
class Fate:
    files: set[str] = field(default_factory=set)  # in which it speaks
    is_kept_apart: bool = False  # torchrun has given its output a file or a prefix
    host: str | None = None
    pid: int | None = None
    traceback: Traceback | None = None
    death: Death | None = None
    is_stopped: bool = False  # a launcher or the scheduler ended it
    collectives: dict[str | None, Collective] = field(default_factory=dict)

    @property
    def is_victim(self) -> bool:
        if self.traceback is None:
            return bool(self.collectives)
        # Once NCCL has given up on a collective, its garbage may raise anything.
        gave_up = (each for each in self.collectives.values() if "unhandled cuda error" not in each.line.text)
        return self.traceback.is_of_a_victim or any(each.order < self.traceback.order for each in gave_up)

    @property
    def has_own_error(self) -> bool:
        return self.traceback is not None and not self.is_victim and not self.traceback.is_disagreement

    @property
    def has_died(self) -> bool:
        return self.death is not None and not self.is_stopped

    @property
    def is_unexplained(self) -> bool:
        """It ended as a victim would, and what it said then is not known."""
        is_ambiguous = self.death is not None and self.death.code in _AMBIGUOUS_CODES
        return self.has_died and is_ambiguous and not self.traceback and not self.collectives


class Processes:
    def __init__(self, attempt: Attempt, first_ranks: Mapping[Origin, set[int]]) -> None:
        self.attempt = attempt
        self.fates: dict[int, Fate] = defaultdict(Fate)
        self.stray_deaths: list[Death] = []  # of launchers, or of ranks that cannot be named
        self.stray_errors: list[Traceback] = []
        self.launcher_errors = [each for each in attempt.tracebacks if each.is_of_a_launcher]
        self._first_ranks = self._find_first_ranks(first_ranks)
        self._tasks_are_ranks = self._are_tasks_ranks()
        self._read_speakers()
        self._read_deaths()
        for (rank, group), collective in attempt.collectives.items():
            if rank < MOST_RANKS and not self._is_late(collective.line.origin, collective.order):
                self.fates[rank].collectives[group] = collective
        self._read_errors()

    @property
    def world_size(self) -> int:
        """At least. A rank after the last that spoke leaves no trace."""
        return min(max(max(self.fates, default=0) + 1, *self.attempt.sizes, 1), MOST_RANKS)

    def rank_of(self, origin: Origin) -> int | None:
        rank = origin.rank
        if rank is None and origin.local is not None and origin.node in self._first_ranks:
            rank = self._first_ranks[origin.node] + origin.local
        elif rank is None and origin.local is None and self._tasks_are_ranks:
            rank = origin.task
        return rank if rank is not None and 0 <= rank < MOST_RANKS else None

    def _find_first_ranks(self, known: Mapping[Origin, set[int]]) -> dict[Origin, int]:
        """Local ranks count from there. In one output of several nodes, a local rank may be any node's."""
        named = [*self.attempt.speakers, *(death.who for death in self.attempt.deaths.values())]
        nodes = {origin.node for origin in named if origin.local is not None}
        found = {node: min(known[node]) for node in nodes if len(known.get(node, ())) == 1}
        # Once as torchrun's output and once as its folder is still one node.
        if len(nodes & self.attempt.agents) > 1 or len(nodes - self.attempt.agents) > 1:
            return found
        agents = {key for key in self.attempt.marks if isinstance(key, tuple) and key[0] == "agent"}
        on_node = max(len(self.attempt.signalled), *(origin.local or 0 for origin in named), 0)
        is_first_node = min((origin.rank for origin in named if origin.rank is not None), default=0) <= on_node
        guessed = {node: 0 for node in nodes if node not in known and len(agents) <= 1 and is_first_node}
        return guessed | found

    def _are_tasks_ranks(self) -> bool:
        """Else each task of srun or mpirun is a launcher."""
        speakers, deaths = self.attempt.speakers, self.attempt.deaths.values()
        if self.attempt.agents or any(death.who.local is not None for death in deaths):
            return False
        if any(origin.task is not None and origin.rank not in (None, origin.task) for origin in speakers):
            return False
        # srun reports every task that fails, and a rank with an uncaught exception does.
        reported = {death.who.task for death in deaths if "srun: " in death.line.text}
        failed = {each.line.origin.rank for each in self.attempt.tracebacks if each.line.origin.task is None} - {None}
        return not reported or failed <= reported

    def _read_speakers(self) -> None:
        for origin in self.attempt.speakers:
            if (rank := self.rank_of(origin)) is not None:
                self.fates[rank].files.add(origin.output)
                self.fates[rank].is_kept_apart |= origin.local is not None
                self.fates[rank].host = origin.pod or self.fates[rank].host
        world = max(self.attempt.sizes, default=0)
        for (size, rank), (host, pid) in self.attempt.places.items():
            if size == world and rank < MOST_RANKS:
                self.fates[rank].host, self.fates[rank].pid = host, pid

    def _read_deaths(self) -> None:
        for death in self.attempt.deaths.values():
            is_stopped = self._was_stopped(death)
            if (rank := self.rank_of(death.who)) is not None:
                fate = self.fates[rank]
                fate.death, fate.is_stopped, fate.pid = death, is_stopped, death.pid or fate.pid
                fate.host = fate.host if death.host in (None, "localhost") and fate.host else death.host
            elif not is_stopped:
                self.stray_deaths.append(death)

    def _was_stopped(self, death: Death) -> bool:
        if death.code in _FAULTS:
            return self._stop_before(death.who, death.order, by="scheduler") is not None
        was_killed = self.attempt.signalled.get((death.who.node, death.pid or 0))
        if death.code == -signal.SIGKILL and death.pid and not was_killed:  # it was dying when torchrun signalled it
            return self._is_late(death.who, death.order)
        is_among_the_rest = death.code == -signal.SIGTERM and not death.is_first
        return was_killed is not None or is_among_the_rest or self._is_late(death.who, death.order)

    def _is_late(self, origin: Origin, order: int) -> bool:
        return self._stop_before(origin, order) is not None

    def _stop_before(self, origin: Origin, order: int, by: str | None = None) -> Stop | None:
        stops = (self.attempt.stops.get(scope) for scope in (origin.node, Origin(origin.output, origin.pod)))
        return next((stop for stop in stops if stop and stop.order < order and by in (None, stop.by)), None)

    def _read_errors(self) -> None:
        """torch marks an uncaught exception with its rank. Any other traceback may have been caught, and printed."""
        strays, survived = [], []
        for traceback in [*self.attempt.tracebacks, *map(_as_traceback, self.attempt.aborts)]:
            origin = traceback.line.origin
            if traceback.is_of_a_launcher or traceback.error.startswith(_NO_FAILURES):
                continue
            rank = self.rank_of(origin)
            fate = self.fates[rank] if rank is not None else Fate()
            if self._is_late(origin, traceback.order) and not fate.has_died:
                continue
            is_certain = origin.rank is not None or not traceback.stack
            is_likely = traceback.reached_the_top and not traceback.is_survived
            if rank is None:
                if is_certain or is_likely or (self.attempt.deaths and not traceback.is_survived):
                    strays.append(traceback)
                elif traceback.reached_the_top:
                    survived.append(traceback)
            elif is_certain or is_likely or (fate.death and fate.death.code > 0):
                has_said = fate.traceback is not None and fate.traceback.line.origin.rank is not None
                if not has_said and not (fate.traceback and not traceback.stack):
                    fate.traceback = traceback
        # Where the output went on, only an exit that nothing else explains shows that the error was not caught.
        deaths = [*self.stray_deaths, *(fate.death for fate in self.fates.values() if fate.is_unexplained)]
        if all(each.is_of_a_victim for each in strays) and any(death and death.code == 1 for death in deaths):
            strays += survived
        self._place(strays)

    def _place(self, strays: list[Traceback]) -> None:
        """Errors that nothing marks belong to the ranks that died without one, if that leaves no choice."""
        said = {fate.traceback.error.partition("\n")[0] for fate in self.fates.values() if fate.traceback}
        errors_by_end, dead_by_end = defaultdict(list), defaultdict(list)
        for each in strays:
            if each.error not in said:  # torchrun's summary repeats them
                errors_by_end[each.line.origin.node, 1 if each.stack else -signal.SIGABRT].append(each)
        for fate in self.fates.values():
            if fate.death and fate.is_unexplained:
                dead_by_end[fate.death.line.origin.node, fate.death.code].append(fate)
        for end, errors in errors_by_end.items():
            dead = dead_by_end[end]
            manners = {each.is_of_a_victim or (each.error.partition(":")[0], each.where) for each in errors}
            if len(manners) == 1 and len(errors) == len(dead):
                for fate, error in zip(dead, errors, strict=True):
                    fate.traceback = error
            else:
                self.stray_errors += errors


def _as_traceback(abort: tuple[Line, int]) -> Traceback:
    line, order = abort
    return Traceback(line, line.text, order=order)
