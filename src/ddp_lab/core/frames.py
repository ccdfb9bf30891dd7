"""Finds the line of the user's own code in a stack."""

import functools
import inspect
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Literal

Stack = list[tuple[str, int, str]]  # file, line and function, from the innermost frame
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RECORDING = (f"{PACKAGE}recorder/", f"{PACKAGE}distributed/torch_private.py")
_BACKENDS = f"{PACKAGE}distributed/backends/"
_WORKLOAD_PARTS = ("workloads/", "training/", "distributed/ulysses/", "launch/runner.py")
_SCAFFOLDING = ("training/recording.py", "training/hooks.py", "training/workload.py")
_FEED = os.path.join("ddp_lab", "training", "feed.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/")  # a log may come from another machine
# The lower the number, the better a file serves as the place to look.
USER, WORKLOAD, LIBRARY, PLUMBING = range(4)


def torch_folder(part: str = "") -> str:
    """Wherever it is installed: a source tree or a cluster's module is in no site-packages."""
    return _torch_folder(getattr(sys.modules.get("torch"), "__file__", None), part)


@functools.cache
def _torch_folder(init_file: str | None, part: str) -> str:
    return os.path.join(os.path.dirname(init_file or "<no torch>/"), part, "")


@functools.cache
def distance(filename: str) -> int:
    """How far a source file is from the user."""
    if filename.startswith(PACKAGE):
        part = filename.removeprefix(PACKAGE)
        return WORKLOAD if part.startswith(_WORKLOAD_PARTS) and part not in _SCAFFOLDING else PLUMBING
    if f"-packages{os.sep}torch{os.sep}" in filename or filename.startswith("<") or _is_in_torch(filename):
        return PLUMBING
    if "site-packages" in filename or "dist-packages" in filename:
        return LIBRARY
    return PLUMBING if filename.startswith(_STANDARD_LIBRARY) or _ANY_STANDARD_LIBRARY.search(filename) else USER


def _is_in_torch(filename: str) -> bool:
    """Also without importing it, since a rank's stack is read again where the run is diagnosed."""
    parents = Path(filename).parents if f"torch{os.sep}" in filename else ()
    folders = (parent for parent in parents if parent.name == "torch")
    return any(os.path.exists(folder / "torch_version.py") for folder in folders)


def nearest_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """`file:line` of the innermost frame among those nearest to the user. `frames` run from the innermost."""
    return _place(*min(frames, key=lambda frame: distance(frame[0]), default=("<none>", 0)))


def calling_line(skip: int = 0, *, users_only: bool = False) -> str | None:
    """The same of the caller's stack, of which it reads as little as it can. `skip` frames are the lab's own."""
    best = frame = sys._getframe(skip + 1)
    least = PLUMBING
    while frame is not None:
        if (found := distance(frame.f_code.co_filename)) < least:
            best, least = frame, found
        frame = frame.f_back if found != USER else None  # type: ignore[assignment]
    return None if users_only and least != USER else _place(best.f_code.co_filename, best.f_lineno)


def callers(skip: int = 0) -> tuple[tuple[str, int, str], ...]:
    """The caller's whole stack without torch's and the lab's plumbing, from the innermost frame."""
    frame: FrameType | None = sys._getframe(skip + 1)
    found = []
    while frame is not None:
        if distance((code := frame.f_code).co_filename) < PLUMBING:
            found.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(found)


def raised_by_signal(error: BaseException) -> bool:
    """Whether a signal's handler raised it, which Python runs in the midst of any code, the lab's included.

    A handler is known by its argument, which is the frame that it interrupted.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        given = inspect.getargvalues(frame)
        rest = given.locals.get(given.varargs or "")
        values = [*map(given.locals.get, given.args), *(rest if type(rest) is tuple else ())]
        if frame.f_back is not None and any(value is frame.f_back for value in values):
            return True
    return isinstance(error, KeyboardInterrupt)


def walk(frame: FrameType) -> Stack:
    return [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in traceback.walk_stack(frame)]


@functools.lru_cache(maxsize=4096)
def _place(filename: str, line: int) -> str | None:
    return f"{shorten(filename)}:{line}" if distance(filename) < PLUMBING else None


def shorten(filename: str) -> str:
    if filename.startswith(PACKAGE):
        return os.path.join("ddp_lab", filename.removeprefix(PACKAGE))
    return filename.rpartition(f"-packages{os.sep}")[2].removeprefix(_START_DIRECTORY)


try:
    _START_DIRECTORY = os.path.join(os.getcwd(), "")
except OSError:  # it was removed, which a script may not mind
    _START_DIRECTORY = ""


def caller_in_backward() -> Literal["function", "thread", "hook", "engine"]:
    """Who issues a collective: an autograd Function's backward, as SyncBatchNorm's, a thread that has no part in
    the pass, a hook, or DDP's C++ itself.
    """
    frame: FrameType | None = sys._getframe(1)
    caller: Literal["hook", "engine"] = "engine"
    while frame is not None and frame.f_code.co_name not in ("backward", "_engine_run_backward"):
        file = frame.f_code.co_filename
        if file.startswith(_BACKENDS):  # their thread runs the callbacks of a hook's futures
            return "hook"
        if file == threading.__file__:  # torch's own threads do not start there
            return "thread"
        caller = caller if file.startswith(_RECORDING) else "hook"
        frame = frame.f_back
    return "function" if frame is not None and frame.f_code.co_name == "backward" else caller


def follow_input(main: Stack, others: Iterable[Stack]) -> Stack:
    """While the lab's loop waits for its input thread, that thread's frames count as the loop's callees."""
    waiter = next((file for file, _, _ in main if distance(file) < PLUMBING), "")
    readers = (stack for stack in others if any(file.endswith(_FEED) for file, _, _ in stack))
    return next(readers, []) + main if waiter.endswith(_FEED) else main


def parse_dump(text: str) -> Stack:
    """The main thread's frames in faulthandler's last dump. That thread stands last."""
    dump = re.split(r"^(?:Current thread|Thread|Stack) .*$", text, flags=re.MULTILINE)
    *others, main = (
        [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', thread)]
        for thread in dump
    )
    return follow_input(main, reversed(others))


def describe_stack(frames: Iterable[tuple[str, int, str]], most: int = 8) -> list[str]:
    """The innermost frame and those outside torch, innermost last as in a traceback."""
    kept = [frame for depth, frame in enumerate(frames) if depth == 0 or distance(frame[0]) < PLUMBING]
    return [f"{shorten(file)}:{line} in {name}" for file, line, name in reversed(kept[:most])]
