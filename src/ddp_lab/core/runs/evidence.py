"""All that a run folder says about how its ranks fared. The job's config is no part of it."""

import gc
import math
import re
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.events import Crash, Joined, Joining, Left, Process, StepEnd
from ddp_lab.core.runs.files import read_json
from ddp_lab.core.runs.folder import JOB_FILE, RankFiles, RunFolder
from ddp_lab.core.runs.journal import Journal, JournalFiles, list_journals, read_journal
from ddp_lab.core.runs.records import Check, Contact, Ending, Exit, Exiting, Report, Sighting

# How much of each journal's end is read. What lies before was looked at while the job ran.
_BUDGET_BYTES, _LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 32 * 2**20, 64 * 2**10, 8 * 2**20
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_AT_ONCE_S = 0.5  # ranks that are killed within this of each other share a cause, such as a lack of memory


@dataclass
class RankEvidence:
    rank: int
    journal: Journal = field(default_factory=Journal)
    env: dict[str, Any] = field(default_factory=dict)
    report: Report | None = None
    exit: Exit | None = None
    is_out_of_reach: bool = False  # what it has done since its last heartbeat here is not known
    has_log: bool = False  # a script's output goes where it would have gone

    @property
    def host(self) -> str | None:
        process = self.journal.last(Process)
        return process.host if process else self.env.get("host")

    @property
    def step(self) -> int | None:
        """The step that it was in, if it got to train."""
        ended, heartbeat = self.journal.last(StepEnd), self.journal.heartbeat
        if ended is None and (heartbeat is None or heartbeat.phase == "setup"):
            return None
        return max(ended.step + 1 if ended else 0, heartbeat.step if heartbeat else 0)

    @cached_property
    def is_recorded(self) -> bool:
        """Whether the absence of a record means anything."""
        heartbeat = self.journal.heartbeat
        return self.journal.last(Process) is not None and not self.journal.torn and not (heartbeat and heartbeat.broken)

    @property
    def is_joining(self) -> bool:
        return len(self.journal.all(Joining)) > len(self.journal.all(Joined))

    @property
    def has_left(self) -> bool:
        left, joining = self.journal.last(Left), self.journal.last(Joining)
        return left is not None and (joining is None or left.time >= joining.time)

    @property
    def succeeded(self) -> bool:
        return self.exit is not None and self.exit.code == 0 and self.exit.stopped_at is None

    @property
    def crash(self) -> Crash | None:
        """The exception that ended it, or that drove it out of the group."""
        crash = self.journal.last(Crash)
        return crash if crash and not self.succeeded and (crash.fatal or self.has_left) else None

    @property
    def died_at(self) -> float | None:
        """When it failed, unless it was told to stop."""
        if self.crash and self.crash.fatal:
            return self.crash.time
        return self.exit.time if self.exit and self.exit.code and self.exit.stopped_at is None else None

    @property
    def idle_s(self) -> float:
        return self.journal.heartbeat.idle_s if self.journal.heartbeat else 0.0


@dataclass
class Evidence:
    ranks: list[RankEvidence]
    ending: Ending | None = None  # None while the job runs, or if its supervisor was killed
    sightings: list[Sighting] = field(default_factory=list)
    spawners: list[RankEvidence] = field(default_factory=list)  # launched, and then spawned the ranks themselves
    contact: Contact | None = None
    unplaced: list[Crash] = field(default_factory=list)  # errors that cannot be laid to one rank

    @property
    def launched(self) -> list[RankEvidence]:
        return self.spawners or self.ranks

    def failed_check(self, name: str) -> Check | None:
        checks = (check for rank in self.ranks if rank.report for check in rank.report.checks)
        return next((check for check in checks if check.name == name and check.passed is False), None)


def read_evidence(
    folder: RunFolder,
    window_bytes: int = _MOST_WINDOW_BYTES,
    others: Sequence[RunFolder] = (),
    ending: Ending | None = None,
) -> Evidence:
    """`others` are the folders that the same job left on other nodes. `ending` stands in for the folder's own."""
    was_enabled = gc.isenabled()
    gc.disable()  # a million new records would set off collections that find nothing
    try:
        return _read([folder, *others], window_bytes, ending)
    finally:
        if was_enabled:
            gc.enable()


def _newest_copies(folders: Sequence[RunFolder]) -> dict[JournalFiles, list[int]]:
    listing = {files: segments for folder in folders for files, segments in list_journals(folder.path).items()}
    if len(folders) == 1:
        return listing
    by_age = sorted(listing, key=lambda files: heartbeat.time if (heartbeat := files.read_heartbeat()) else 0.0)
    return {files: listing[files] for files in {(files.rank, files.pid): files for files in by_age}.values()}


def _read(folders: Sequence[RunFolder], window_bytes: int, ending: Ending | None) -> Evidence:
    folder = next((folder for folder in folders if folder.read_contact()), folders[0])  # the supervisor's
    listing, contact = _newest_copies(folders), folder.read_contact()
    homes = {files.rank: RunFolder(files.folder) for files in listing}
    ending = ending or next(filter(None, (each.read_ending() for each in (folder, *folders))), None)
    window_bytes = min(window_bytes, _MOST_WINDOW_BYTES, max(_LEAST_WINDOW_BYTES, _BUDGET_BYTES // (len(listing) or 1)))
    try:
        world = range(_world_size(folder))
    except InvalidInput:
        if not listing or read_json(folder.path / JOB_FILE):
            raise
        world = range(max(homes) + 1)  # job.json is torn or missing
    # Before the journals, or a rank that ends in between would seem to have left its last collective out.
    exits = [_exit_of(homes.get(rank, folder).rank(rank), ending) for rank in world]
    first_failure = min((exit.time for exit in exits if exit and exit.code), default=math.inf)
    own: dict[int, Journal] = {}
    spawned: dict[int, list[Journal]] = defaultdict(list)
    for files, segments in listing.items():
        journal = read_journal(files, segments, window_bytes)
        process = journal.last(Process)
        if process is None or process.launched:
            own[files.rank] = journal
        elif journal.last(Joining):
            spawned[files.rank].append(journal)

    def rank_evidence(rank: int, journal: Journal | None, exit: Exit | None) -> RankEvidence:
        files, journal = homes.get(rank, folder).rank(rank), journal or Journal()
        lost_at = contact.lost.get(str(rank)) if contact and exit is None else None
        is_out_of_reach = lost_at is not None and (journal.heartbeat is None or journal.heartbeat.time <= lost_at)
        exit = _as_stopped(exit, journal, ending, first_failure)
        if exit and exit.stopped_at is not None:
            journal.forget_after(exit.stopped_at)  # what being stopped caused is no evidence
        return RankEvidence(
            rank, journal, files.read_env(), files.read(Report), exit, is_out_of_reach, files.log.exists()
        )

    launched = [rank_evidence(rank, own.get(rank), exits[rank]) for rank in world]
    if not spawned or any(rank.journal.last(Joining) for rank in launched):
        return Evidence(launched, ending, folder.read_sightings(), contact=contact)

    # A script may spawn several worlds in turn. The last one is the one that matters.
    newest = {rank: max(journals, key=lambda j: j.all(Joining)[-1].time) for rank, journals in spawned.items()}
    size = max((journal.all(Joining)[-1] for journal in newest.values()), key=lambda joining: joining.time).world_size
    ranks = [rank_evidence(rank, newest.get(rank), _spawned_exit(rank, launched[0])) for rank in range(size)]
    return Evidence(ranks, ending, folder.read_sightings(), launched, contact)


def _world_size(folder: RunFolder) -> int:
    """A command's ranks tell it themselves."""
    if found := folder.read_world():
        return found.size
    job = folder.read_job()
    return 0 if job.get("launcher", {}).get("_name_") == "command" else job["world_size"]


def _exit_of(files: RankFiles, ending: Ending | None) -> Exit | None:
    """Where a script's agent was killed, the script's own word stands in once the job is over."""
    if (exit := files.read(Exit)) or ending is None:
        return exit
    word = files.read(Exiting)
    return Exit(word.time, word.code or 0) if word else None


def _as_stopped(exit: Exit | None, journal: Journal, ending: Ending | None, first_failure: float) -> Exit | None:
    """Nobody tells a script's agent who signalled its rank. So that is worked out from the order of things."""
    if exit is None or exit.stopped_at is not None:
        return exit
    crash = journal.last(Crash)
    by_ctrl_c = crash is not None and crash.error.startswith("KeyboardInterrupt")
    if ending and ending.reason == "interrupted" and (by_ctrl_c or -exit.code in _INTERRUPTS):
        return replace(exit, stopped_at=min(ending.time, crash.time - 1e-3 if crash and by_ctrl_c else exit.time))
    has_run_on = ending is not None and ending.reason == "interrupted" and exit.code == 0
    if ending and ending.reason != "finished" and exit.time > ending.time and not has_run_on:
        return replace(exit, stopped_at=ending.time)
    # A launcher ends the other ranks after the first failure, also if that rank had not joined and so is unknown.
    is_joining = len(journal.all(Joining)) > len(journal.all(Joined))
    if -exit.code in (signal.SIGTERM, signal.SIGKILL) and exit.time > first_failure + _AT_ONCE_S * (
        exit.code == -signal.SIGKILL
    ):
        return replace(exit, stopped_at=exit.time)
    return replace(exit, stopped_at=exit.time) if exit.code == -signal.SIGTERM and is_joining else exit


def _spawned_exit(rank: int, spawner: RankEvidence) -> Exit | None:
    """Such a rank has no agent. But torch.multiprocessing names the one that died in its exception."""
    crash = spawner.crash
    died = crash and re.search(rf"process {rank} terminated with (?:signal (\w+)|exit code (\d+))", crash.error)
    if crash and died:
        return Exit(crash.time, int(died[2]) if died[2] else -getattr(signal, died[1], signal.SIGKILL))
    if spawner.exit is None or spawner.succeeded:
        return spawner.exit
    return Exit(spawner.exit.time, -signal.SIGTERM, stopped_at=spawner.exit.stopped_at or spawner.exit.time)
