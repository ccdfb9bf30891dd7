"""Finds the line of the user's own code in a stack."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Literal

import ddp_lab

PACKAGE = os.path.dirname(ddp_lab.__file__) + os.sep
_RECORDING = (f"{PACKAGE}recorder{os.sep}", f"{PACKAGE}torch_private")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The lower the number, the better a file serves as the place to look.
USER, WORKLOAD, LIBRARY, PLUMBING = range(4)


@functools.lru_cache(maxsize=4096)
def distance(filename: str) -> int:
    """How far a source file is from the user."""
    if filename.startswith(PACKAGE):
        part = filename.removeprefix(PACKAGE).split(os.sep)[0]
        return WORKLOAD if part in ("workloads", "training", "faults", "ops", "context.py", "runner.py") else PLUMBING
    if f"-packages{os.sep}torch{os.sep}" in filename or filename.startswith("<"):
        return PLUMBING
    if "site-packages" in filename or "dist-packages" in filename:
        return LIBRARY
    return PLUMBING if filename.startswith(_STANDARD_LIBRARY) else USER


def nearest_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """`file:line` of the innermost frame among those nearest to the user. `frames` run from the innermost."""
    best, best_distance = None, PLUMBING
    for filename, line in frames:
        if distance(filename) < best_distance:
            best, best_distance = (filename, line), distance(filename)
            if best_distance == USER:
                break
    return None if best is None else f"{shorten(best[0])}:{best[1]}"


@functools.lru_cache(maxsize=4096)
def shorten(filename: str) -> str:
    if filename.startswith(PACKAGE):
        return os.path.join("ddp_lab", filename.removeprefix(PACKAGE))
    return filename.rpartition(f"-packages{os.sep}")[2].removeprefix(_START_DIRECTORY)


_START_DIRECTORY = os.path.join(os.getcwd(), "")


def walk(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


_lines: dict[tuple[int, int], tuple[CodeType, str | None]] = {}  # by the code's id and the instruction


def calling_line() -> str | None:
    """As nearest_line of the caller's stack. It runs in every step, so it remembers what it can."""
    frame: FrameType | None = sys._getframe(1)
    best, best_distance = None, PLUMBING
    while frame is not None and best_distance != USER:
        if (found := distance(frame.f_code.co_filename)) < best_distance:
            best, best_distance = frame, found
        frame = frame.f_back
    if best is None:
        return None
    key = id(best.f_code), best.f_lasti
    if key not in _lines:
        if len(_lines) >= 4096:
            _lines.clear()
        _lines[key] = best.f_code, f"{shorten(best.f_code.co_filename)}:{best.f_lineno}"  # held, it keeps its id
    return _lines[key][1]


def caller_in_backward() -> Literal["function", "hook", "engine"]:
    """Who issues a collective: an autograd Function's backward, as SyncBatchNorm's, a hook, or DDP's C++ itself."""
    frame: FrameType | None = sys._getframe(1)
    caller: Literal["hook", "engine"] = "engine"
    while frame is not None and frame.f_code.co_name not in ("backward", "_engine_run_backward"):
        caller = caller if frame.f_code.co_filename.startswith(_RECORDING) else "hook"
        frame = frame.f_back
    return "function" if frame is not None and frame.f_code.co_name == "backward" else caller


def parse_dump(text: str) -> list[tuple[str, int, str]]:
    """The main thread's frames in faulthandler's last dump, from the innermost. That thread stands last."""
    thread = re.split(r"^(?:Current thread|Thread|Stack) .*$", text, flags=re.MULTILINE)[-1]
    return [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', thread)]


def describe_stack(frames: Iterable[tuple[str, int, str]], most: int = 8) -> list[str]:
    """The innermost frame and those outside torch, innermost last as in a traceback."""
    kept = [frame for depth, frame in enumerate(frames) if depth == 0 or distance(frame[0]) < PLUMBING]
    return [f"{shorten(file)}:{line} in {name}" for file, line, name in reversed(kept[:most])]
