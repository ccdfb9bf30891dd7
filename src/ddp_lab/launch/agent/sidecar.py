"""The sidecar: the agent beside a watched script's rank.

It is neither the rank's parent nor its child, and holds none of its files open. So the script goes on if the sidecar
is killed or stopped.
"""

import fcntl
import os
import select
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ddp_lab.core import processes
from ddp_lab.core.runs.folder import RankFiles, RunFolder
from ddp_lab.core.runs.records import Exit, Exiting
from ddp_lab.launch.agent import SCRIPT_GRACE_S
from ddp_lab.launch.agent.vitals import Vitals

_ROUND_S, _POLL_S = 0.5, 0.05
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # from Linux 6.15


class SidecarControl:
    """How the supervisor reaches a sidecar. By default it does not: whoever started the rank signals the rank."""

    awaited = False  # the rank waits at its end until the sidecar is done
    lag_s = 0.0  # how much sooner another rank's sidecar may have had the same order

    def signals(self) -> list[int]:
        """The signals to pass on, of those that have arrived since the last call."""
        return []

    def must_stop(self) -> bool:
        return False

    def finish(self, code: int) -> object:
        """Called when the rank has ended."""
        return None


class _FolderControl(SidecarControl):
    """The user's own command has started the rank, so only the run folder reaches it."""

    lag_s = _ROUND_S + 0.2

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def must_stop(self) -> bool:
        self._folder.refresh()
        ending = self._folder.read_ending()
        return ending is not None and ending.reason in ("failed", "hung")


def main(folder: str, rank: str, pid: str) -> NoReturn:
    _serve(int(pid), RunFolder(Path(folder)).rank(int(rank)), lambda files: _FolderControl(RunFolder(files.folder)))


def start_sidecar(
    files: RankFiles, control: Callable[[RankFiles], SidecarControl] = lambda _: SidecarControl()
) -> int | None:
    """Start a sidecar beside this process, which must have no threads. Returns its pid, or None if that failed."""
    pid = os.getpid()
    with suppress(OSError, ValueError):
        told, tell = os.pipe()
        with open(told, "rb") as answer:
            with open(tell, "wb", buffering=0) as pipe:
                if (between := os.fork()) == 0:
                    try:
                        if sidecar := os.fork():
                            pipe.write(b"%d" % sidecar)
                        else:
                            pipe.close()
                            _serve(pid, files, control)
                    finally:
                        os._exit(0)
            os.waitpid(between, 0)
            return int(answer.read())
    return None


def _serve(pid: int, files: RankFiles, control: Callable[[RankFiles], SidecarControl]) -> NoReturn:
    try:
        _detach()
        os.chdir(files.folder)  # if that is moved or replaced, nothing here touches what takes its place
        files = replace(files, folder=Path())
        _stay_with(pid, files, control(files))
    finally:
        os._exit(0)


def _detach() -> None:
    """A scheduler signals every process of a job, and a launcher waits until its pipes are closed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                os.dup2(nowhere, descriptor)


def _stay_with(pid: int, files: RankFiles, control: SidecarControl) -> None:
    rank, vitals = _Process(pid), Vitals(pid, files)
    files.reserve(Exit)
    stopped_at: float | None = None
    while not rank.has_ended(_POLL_S if control.awaited else _ROUND_S):
        if (report := files.read(Exiting) if control.awaited else None) and report.code is not None:
            break
        for number in control.signals():
            processes.send(pid, number)
        if stopped_at is None and control.must_stop():
            stopped_at = time.time() - control.lag_s
            processes.send(pid, signal.SIGTERM)
            processes.send(pid, signal.SIGCONT)
        if stopped_at is None:
            vitals.look()
        elif time.time() - stopped_at >= SCRIPT_GRACE_S + control.lag_s:
            processes.send(pid, signal.SIGKILL)
    own_report = files.read(Exiting)
    code = rank.code if rank.code is not None else (own_report.code or 0) if own_report else None
    record = vitals.exit(-signal.SIGKILL if code is None else code, stopped_at)
    if files.read(Exit) is None:  # else its parent was first, and knows best
        files.write(replace(record, is_guess=code is None))
    control.finish(record.code)


class _Process:
    """A process that is no child of ours. Its exit status can be read until it is reaped, and on new kernels after."""

    def __init__(self, pid: int) -> None:
        self._pid, self._first = pid, processes.status(pid)
        self.code: int | None = None
        self._handles = []
        with suppress(OSError, AttributeError):  # before Linux 5.3, or in a Python built for such
            self._handles = [os.pidfd_open(pid)]

    def has_ended(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while True:
            select.select(self._handles, [], [], timeout_s if self._handles else _POLL_S)
            status = processes.status(self._pid)
            if status is None or self._first is None or status.started != self._first.started:
                self.code = self._code_after_reaping()
                return True
            if status.state in "ZX":
                self.code = os.waitstatus_to_exitcode(status.wait_status)
                return True
            if time.monotonic() >= deadline:
                return False

    def _code_after_reaping(self) -> int | None:
        with suppress(OSError, IndexError):
            answer = fcntl.ioctl(self._handles[0], _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, wait_status = struct.unpack("Q52xi", answer)
            return os.waitstatus_to_exitcode(wait_status) if known & _PIDFD_INFO_EXIT else None
        return None
