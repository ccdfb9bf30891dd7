"""What /proc says of other processes. psutil will not do: a watched script's environment needs only torch."""

import os
import signal
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_EXITING = 0x4  # the kernel's PF_EXITING


class Status(NamedTuple):
    state: str  # R, S, T for stopped, Z for ended but not yet waited for, ...
    parent: int
    is_exiting: bool
    started: int  # with the pid, this names one process for good
    wait_status: int  # once it is exiting


def status(pid: int) -> Status | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return Status(
            fields[0].decode(), int(fields[1]), bool(int(fields[6]) & _EXITING), int(fields[19]), int(fields[49])
        )
    except (OSError, IndexError):
        return None


def is_alive(pid: int) -> bool:
    found = status(pid)
    return found is not None and found.state not in "ZX"


def send(pid: int, number: int) -> None:
    """A negative `pid` is a process group. One that has ended is no error."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_launchers(root: int, ranks: Collection[int] = ()) -> None:
    """Kill `root` and what stands between it and the processes `ranks`, so that none of them runs another line.

    Where no rank is below it, as under srun, that is all that is below it. This process is spared.
    """
    family = _family(root, ranks)
    above_ranks = set(ranks)
    for pid in reversed(family):
        if pid in above_ranks:
            above_ranks.add(family[pid])
    doomed = [pid for pid in family if pid in above_ranks or root not in above_ranks]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # else one would see another die, and clean up
        for pid in doomed:
            if pid != os.getpid() and pid not in ranks:
                send(pid, number)


def below(root: int, among: Collection[int]) -> list[int]:
    """Those of `among` that are the nearest below `root`."""
    return [pid for pid in _family(root, among) if pid in among]


def _family(root: int, leaves: Collection[int]) -> dict[int, int]:
    """`root` and all below it, down to `leaves`: each with its parent, and after it."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if found := status(pid):
            children[found.parent].append(pid)
    family = [(root, 0)]
    for pid, _ in family:
        family += [] if pid in leaves else [(child, pid) for child in children[pid]]
    return dict(family)
