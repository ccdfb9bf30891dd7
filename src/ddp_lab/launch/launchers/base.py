"""What a launcher is, and what all of them need to start a rank."""

import json
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.frames import PACKAGE
from ddp_lab.core.job import Job
from ddp_lab.core.rank_info import MPI_NAMES
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.distributed.machine import threads_per_rank
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.recorder.inject import SANDBOX_VARIABLE

SUPERVISOR_VARIABLE = "DDP_LAB_SUPERVISOR_PID"
PROGRAM_VARIABLE = "DDP_LAB_PROGRAM"
JOB_VARIABLE = "DDP_LAB_JOB"  # holds the whole job, for a launcher that shares no file with its ranks
# Left by a launcher around this process, these would send the ranks to its rendezvous.
_STALE_NAMES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_STALE_NAMES |= {"GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", *(name for names in MPI_NAMES for name in names)}
_STALE_PREFIXES = ("TORCHELASTIC_", "PET_", "DDP_LAB_LOOPBACK")


@dataclass(frozen=True)
class Launch:
    """One job, ready to start."""

    job: Job
    folder: RunFolder
    secrets: Mapping[str, str]  # variables that carry what job.json must not hold
    preload: tuple[str, ...] = ()
    program: tuple[str, ...] | None = None  # a user's own script, as the interpreter's arguments, or command
    server: ControlServer | None = None  # where the ranks have been started already, and connect to this
    pinned_folder: RunFolder | None = None  # a script's job goes on when its folder is moved

    def environment(self) -> dict[str, str]:
        """The variables that all ranks on this host share, before the launcher adds its own."""
        environment = with_job_variables(
            self.inherited(), self.job, self.job.world_size, None, self.program is not None
        )
        if self.program is not None:
            environment[PROGRAM_VARIABLE] = json.dumps(self.program)
        return environment | {SUPERVISOR_VARIABLE: str(os.getpid())}

    def inherited(self) -> dict[str, str]:
        """This process's variables and the job's secrets, without those of a launcher around it."""
        fresh = (name for name in os.environ if name not in _STALE_NAMES and not name.startswith(_STALE_PREFIXES))
        return {name: os.environ[name] for name in fresh} | dict(self.secrets)


def with_job_variables(
    base: Mapping[str, str], job: Job, ranks_on_host: int, cores: int | None, is_program: bool
) -> dict[str, str]:
    """Without `cores`, a rank gets an equal share of this process's."""
    merged: dict[str, str | None] = {**base, **job.env}
    if not is_program:
        merged["OMP_NUM_THREADS"] = merged.get("OMP_NUM_THREADS") or str(cores or threads_per_rank(ranks_on_host))
    elif job.device == "cpu":
        merged["CUDA_VISIBLE_DEVICES"] = ""
    if is_program and job.workload.arguments.get("sandbox"):
        merged[SANDBOX_VARIABLE] = "1"
    return {name: value for name, value in merged.items() if value is not None}


class Ranks(ABC):
    """The ranks of a job that was started. How each one ends is written to the run folder."""

    @abstractmethod
    def wait(self, timeout_s: float) -> bool:
        """Wait at most this long, and say whether all processes have ended."""

    @abstractmethod
    def terminate(self) -> None:
        """Ask the ranks to end."""

    @abstractmethod
    def send_signal(self, number: int) -> None:
        """Pass a signal on to a script's ranks. It is called from that signal's handler."""

    @abstractmethod
    def close(self) -> None:
        """Free what the job held. Of the lab's own ranks, kill what is left."""

    def error(self) -> str | None:
        """What went wrong with the launcher itself, once the processes have ended."""
        return None

    def were_interrupted(self) -> bool:
        """Whether somebody other than the supervisor has told them to stop."""
        return False


class Launcher(ABC):
    spans_hosts: ClassVar[bool] = False

    def check(self, job: Job) -> None:
        """Raise InvalidInput for a job that this launcher cannot start."""
        if job.nodes == 1:
            interpreter(job)
        elif not self.spans_hosts:
            raise InvalidInput(
                f"nodes={job.nodes}, but launcher={job.launcher.name} uses one host. "
                "Use nodes=1, or launcher=torchrun, mpirun or slurm."
            )

    def warm_up(self, launch: Launch) -> None:  # noqa: B027
        """Begin, without waiting, what would make `start` faster. The run folder does not exist yet."""

    @abstractmethod
    def start(self, launch: Launch) -> Ranks:
        """Start the ranks and return at once."""


class Ticket(ABC):
    """A job in a scheduler's hands."""

    name: str  # "Slurm job 12"

    @abstractmethod
    def state(self, *, soon: bool = False) -> str | None:
        """A few words while the job waits or runs, and None once it is over. With `soon`, that is expected."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def verdict(self) -> str | None:
        """Once the job is over: a sentence that says so, if it was the scheduler that ended it."""

    @abstractmethod
    def error(self) -> str:
        """What the scheduler's log says of a job that left no result."""


class Scheduler(Launcher):
    """Queues a job. That is supervised inside its allocation, so time in the queue is no hang."""

    spans_hosts = True

    @abstractmethod
    def submit(self, launch: Launch) -> Ticket:
        """Raises InvalidInput or Unsupported if the job was not queued."""

    def start(self, launch: Launch) -> Ranks:
        raise TypeError("a scheduler's job is submitted")


class Exporter(Launcher):
    """Starts nothing, but writes a file that the user submits."""

    spans_hosts = True

    @abstractmethod
    def export(self, launch: Launch) -> list[str]:
        """Returns the lines that tell the user how to go on."""

    def start(self, launch: Launch) -> Ranks:
        raise InvalidInput(f"launcher={launch.job.launcher.name} runs nothing from here. Choose another launcher.")


def require_program(name: str, remedy: str) -> str:
    if found := shutil.which(os.path.expanduser(name)):
        return os.path.abspath(found)
    raise Unsupported(f"{name} is not installed here, or not on the PATH. {remedy}")


def interpreter(job: Job) -> str:
    if job.python is None:
        return sys.executable
    found = shutil.which(os.path.expanduser(job.python))
    if found is None:
        raise InvalidInput(f"python={job.python} is not a program here. Give a path such as .venv/bin/python.")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link


def remote_interpreter(job: Job) -> str:
    """The ranks' interpreter, which need not exist on this host."""
    try:
        return interpreter(job)
    except InvalidInput:
        return job.python or sys.executable


def boot_arguments(module: str, *arguments: object) -> list[str]:
    """What to put after any interpreter to call `module.main(*arguments)` in it."""
    return [str(Path(PACKAGE) / "core" / "boot.py"), module, *map(str, arguments)]
