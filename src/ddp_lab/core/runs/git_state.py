"""git_rank0.json: the commit of the checkout that rank 0 runs from. No rank runs git; its supervisor does."""

import os
import subprocess
from contextlib import suppress
from typing import Any

from ddp_lab.core.frames import USER, distance
from ddp_lab.core.runs.files import read_json
from ddp_lab.core.runs.folder import RunFolder

_TIMEOUT_S = 5


def record_git_state(folder: RunFolder) -> None:
    """Does it once, as soon as rank 0 has said where its code is. Call it early: the user may go on editing."""
    files = folder.rank(0)
    if files.path("git", "json").exists() or not isinstance(code := files.read_env().get("code"), dict):
        return
    script = code["script"] if code["script"] and distance(code["script"]) == USER else None
    state: dict[str, Any] = {"commit": None, "dirty": None}
    with suppress(OSError, subprocess.SubprocessError):  # no git, no checkout, or none that this host sees
        directory, name = os.path.split(os.path.realpath(script)) if script else (code["working_directory"], None)
        state["commit"] = _git(directory, "rev-parse", "--verify", "HEAD")
        # Other untracked files do not count, or a run's own output would make the next run's tree dirty.
        changed = _git(directory, "status", "--porcelain", "--untracked-files=no")
        state["dirty"] = bool(changed or (name and not _git(directory, "ls-files", "--", name)))
    files.write_json("git", state)


def read_git_state(folder: RunFolder) -> dict[str, Any]:
    return read_json(folder.rank(0).path("git", "json")) or {}


def _git(directory: str, *arguments: str) -> str:
    # An optional lock on the index could make the user's own git command fail.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", directory, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=True)
    return done.stdout.decode(errors="replace").strip()
