"""What a launcher is, and what all of them need to start a rank."""

import json
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ddp_lab
from ddp_lab.errors import InvalidInput
from ddp_lab.job import Job
from ddp_lab.machine import threads_per_rank
from ddp_lab.runs.folder import RunFolder

SUPERVISOR_VARIABLE = "DDP_LAB_SUPERVISOR_PID"
PROGRAM_VARIABLE = "DDP_LAB_PROGRAM"
# Left by a launcher around this process, these would send the ranks to its rendezvous.
_STALE_NAMES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_STALE_PREFIXES = ("TORCHELASTIC_", "PET_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "DDP_LAB_LOOPBACK")


@dataclass(frozen=True)
class Launch:
    """One job, ready to start."""

    job: Job
    folder: RunFolder
    secrets: Mapping[str, str]  # variables that carry what job.json must not hold
    preload: tuple[str, ...] = ()
    program: tuple[str, ...] | None = None  # the interpreter's arguments, where a rank is a user's own script

    def environment(self) -> dict[str, str]:
        """The variables that all ranks share, before the launcher adds its own."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in _STALE_NAMES and not name.startswith(_STALE_PREFIXES)
        }
        merged: dict[str, str | None] = {**inherited, **self.job.env, **self.secrets}
        ranks_on_host, threads = self.job.world_size // self.job.nodes, merged.get("OMP_NUM_THREADS")
        if self.program is None:
            merged["OMP_NUM_THREADS"] = threads or str(threads_per_rank(ranks_on_host))
        else:
            merged["OMP_NUM_THREADS"] = threads or ("1" if ranks_on_host > 1 else None)  # as torchrun does
            merged[PROGRAM_VARIABLE] = json.dumps(self.program)
            if self.job.device == "cpu":
                merged["CUDA_VISIBLE_DEVICES"] = ""
        merged[SUPERVISOR_VARIABLE] = str(os.getpid())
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
    def close(self) -> None:
        """Kill whatever is left, and free what the job held."""

    def error(self) -> str | None:
        """What went wrong with the launcher itself, once the processes have ended."""
        return None


class Launcher(ABC):
    def check(self, job: Job) -> None:
        """Raise InvalidInput for a job that this launcher cannot start."""
        interpreter(job)
        if job.nodes != 1:
            raise InvalidInput(f"nodes={job.nodes}, but launcher={job.launcher.name} uses one host. Use nodes=1.")

    def warm_up(self, launch: Launch) -> None:  # noqa: B027
        """Begin, without waiting, what would make `start` faster. The run folder does not exist yet."""

    @abstractmethod
    def start(self, launch: Launch) -> Ranks:
        """Start the ranks and return at once."""


def interpreter(job: Job) -> str:
    if job.python is None:
        return sys.executable
    found = shutil.which(os.path.expanduser(job.python))
    if found is None:
        raise InvalidInput(f"python={job.python} is not a program here. Give a path such as .venv/bin/python.")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link


def boot_arguments(module: str, *arguments: object) -> list[str]:
    """What to put after any interpreter to call `module.main(*arguments)` in it."""
    return [str(Path(ddp_lab.__file__).with_name("boot.py")), module, *map(str, arguments)]
