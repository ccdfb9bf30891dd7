"""Closes /dev/shm to a command that is pointed at it, as in os.system("rm -r /dev/shm/checkpoint-1").

Landlock must leave that folder open to the ranks, whose tensors and collectives go through it.
"""

import functools
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ddp_lab.recorder.sandbox import landlock

SHARED_MEMORY = "/dev/shm"


def guard_commands(writable: Sequence[str]) -> None:
    """`writable` is what such a command may still write to."""
    system, start = os.system, subprocess.Popen._execute_child  # type: ignore[attr-defined]

    def run(call: Callable[[], Any], command: Any, cwd: Any) -> Any:
        if not _is_pointed_at_shared_memory(command, cwd):
            return call()
        devices = [path for name in os.listdir("/dev") if not os.path.islink(path := f"/dev/{name}")]
        allowed = [*writable, *(path for path in devices if path != SHARED_MEMORY)]
        with ThreadPoolExecutor(1, initializer=landlock.allow_writes_only_in, initargs=(allowed,)) as thread:
            return thread.submit(call).result()

    @functools.wraps(system)
    def guarded_system(command: Any) -> Any:
        return run(lambda: system(command), command, None)

    @functools.wraps(start)
    def guarded_start(*args: Any) -> Any:
        return run(lambda: start(*args), args[1], args[6])

    os.system, subprocess.Popen._execute_child = guarded_system, guarded_start  # type: ignore[attr-defined]


def _is_pointed_at_shared_memory(command: Any, cwd: Any) -> bool:
    """Python enters the sandbox by itself, and may be a rank."""
    parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
    text = " ".join(map(os.fsdecode, parts)) if isinstance(parts, Sequence) else ""
    try:
        words = shlex.split(os.path.expandvars(text))
    except ValueError:
        words = text.split()
    if not words or os.path.basename(words[0]).startswith("python"):
        return False
    folder = os.fsdecode(cwd or ".")
    paths = (os.path.join(folder, os.path.expanduser(word.rpartition("=")[2].lstrip("012&>"))) for word in words)
    return SHARED_MEMORY in text or any(f"{os.path.realpath(path)}/".startswith(f"{SHARED_MEMORY}/") for path in paths)
