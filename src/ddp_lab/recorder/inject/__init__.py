"""Puts the recorder into a user's unmodified script, and into any rank that it or a command starts.

site/sitecustomize.py is imported by every interpreter that has these variables.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote, unquote

RUN_VARIABLE = "DDP_LAB_WATCH"
SANDBOX_VARIABLE = "DDP_LAB_SANDBOX"
# Open MPI and DeepSpeed give other hosts only the variables that begin like these.
ALIASES = (f"OMPI_{RUN_VARIABLE}", f"PYTHON_{RUN_VARIABLE}")
# What torchrun tells a rank, and a script that starts its own ranks would not have had.
_RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
)


@dataclass(frozen=True)
class Watch:
    """What the watched processes are told. Under a command, that is only the folder."""

    folder: str
    site: str = str(Path(__file__).with_name("site"))
    pid: int | None = None  # of the process that was launched as a rank
    rank: int = 0  # of that process
    local_rank: int = 0
    port: str | None = None  # its MASTER_PORT
    placed_by_lab: bool = False  # the lab chose how many such processes there are, and where
    given: list[str] = field(default_factory=list)  # the variables that it added, for ranks of its own only
    awaited_sidecar: int | None = None  # the pid to wait for at the end
    member: int | None = None  # the pid of a rank that is in a group: what it starts are helpers, and no ranks

    def encode(self) -> str:
        """In letters that pass through any launcher's shell."""
        return quote(json.dumps(asdict(self), separators=(",", ":")), errors="surrogateescape")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        paths = [self.site, *filter(None, [base.get("PYTHONPATH")])]
        return {**base, "PYTHONPATH": os.pathsep.join(paths), RUN_VARIABLE: self.encode()}

    @classmethod
    def amend(cls, **fields: Any) -> None:
        """For this process and those that it starts from now on."""
        if watch := cls.find():
            os.environ[RUN_VARIABLE] = replace(watch, **fields).encode()

    @classmethod
    def find(cls) -> "Watch | None":
        text = next(filter(None, map(os.environ.get, (RUN_VARIABLE, *ALIASES))), None)
        return cls(**json.loads(unquote(text))) if text else None


def become_script(arguments: Sequence[str], watch: Watch) -> NoReturn:
    """Replace this process with a fresh interpreter that runs the script.

    Python itself runs it, so `__main__`, sys.argv and tracebacks are its own.
    """
    os.execve(sys.executable, [sys.executable, "-u", *arguments], script_environment(os.environ, watch))


def script_environment(base: Mapping[str, str], watch: Watch, *, as_torchrun: bool = True) -> dict[str, str]:
    """With `as_torchrun`, ranks that share a host get one thread each."""
    environ, given = dict(base), list(_RANK_VARIABLES)
    if as_torchrun and int(environ["LOCAL_WORLD_SIZE"]) > 1 and not environ.get("OMP_NUM_THREADS"):
        environ["OMP_NUM_THREADS"] = "1"
        given.append("OMP_NUM_THREADS")
    on_one_host = environ.get("LOCAL_WORLD_SIZE") == environ["WORLD_SIZE"]
    return replace(
        watch,
        pid=os.getpid(),
        rank=int(environ["RANK"]),
        local_rank=int(environ.get("LOCAL_RANK", 0)),
        port=environ.get("MASTER_PORT"),
        given=given if watch.placed_by_lab and on_one_host else [],
    ).environment(environ)
