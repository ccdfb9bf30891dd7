"""Finds the line of the user's own code in a stack."""

import functools
import os
import sysconfig
from collections.abc import Iterable

import ddp_lab

_PACKAGE = os.path.dirname(ddp_lab.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The lower the number, the better a file serves as the place to look.
USER, WORKLOAD, LIBRARY, PLUMBING = range(4)


@functools.lru_cache(maxsize=4096)
def distance(filename: str) -> int:
    """How far a source file is from the user."""
    if filename.startswith(_PACKAGE):
        part = filename.removeprefix(_PACKAGE).split(os.sep)[0]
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
    if filename.startswith(_PACKAGE):
        return os.path.join("ddp_lab", filename.removeprefix(_PACKAGE))
    return filename.rpartition(f"-packages{os.sep}")[2].removeprefix(_START_DIRECTORY)


_START_DIRECTORY = os.path.join(os.getcwd(), "")
