"""The parent agent: starts one of the lab's own ranks, stays with it, and writes down how it ended."""

import fcntl
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from ddp_lab.core import processes
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.records import Exit
from ddp_lab.launch.agent import GRACE_S
from ddp_lab.launch.agent.output import Stream
from ddp_lab.launch.agent.vitals import Vitals

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ROUND_S = 0.5


class ParentControl:
    """How the supervisor reaches a parent agent. On one host that is by signals, so only its pid is followed."""

    def __init__(self, supervisor_pid: int | None = None) -> None:
        self._supervisor_pid = supervisor_pid

    def start(self) -> None:
        """Called once the rank is forked, so that threads may be started."""

    def is_disconnected(self) -> bool:
        return self._supervisor_pid is not None and not processes.is_alive(self._supervisor_pid)

    def signalled(self) -> None:
        """Called when a signal tells the agent to stop."""


def run_as_child(work: Callable[[], int], files: RankFiles, control: ParentControl) -> int:
    """Run `work` in a child process, and return the child's exit status: negative for a signal."""
    stream = Stream(files.log)
    files.reserve(Exit)
    their_lifeline, lifeline = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until there is a child to pass them to
    pid = os.fork()
    if pid == 0:
        os.close(lifeline)
        _become_rank(work, stream, their_lifeline)
    for descriptor in (their_lifeline, stream.theirs):
        os.close(descriptor)
    control.start()
    return _Parent(pid, files, control).watch(stream)


def _become_rank(work: Callable[[], int], stream: Stream, lifeline: int) -> None:
    status = 1
    try:
        # When the agent ends, however it does, the kernel kills this process group: a stopped rank
        # and a rank's data-loader workers included, which a watchdog thread would miss.
        os.setsid()
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        os.set_inheritable(lifeline, True)
        if select.select([lifeline], [], [], 0)[0]:
            return
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        os.dup2(stream.theirs, 1)
        os.dup2(stream.theirs, 2)
        os.close(stream.ours)
        os.close(stream.theirs)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        status = work()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        # No interpreter teardown: it is slow, and after a failure it can wait for a collective forever.
        os._exit(status)


class _Parent:
    def __init__(self, pid: int, files: RankFiles, control: ParentControl) -> None:
        self._pid, self._files, self._control = pid, files, control
        self._vitals = Vitals(pid, files)
        self._stopped_at: float | None = None
        self._kill_at = float("inf")
        self._next_round = 0.0

    def watch(self, stream: Stream) -> int:
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

        sources: list[Stream | int] = [woken, stream]
        while (code := self._exit_code()) is None:
            ready = select.select(sources, [], [], _ROUND_S)[0]
            for source in ready:
                if isinstance(source, int):
                    os.read(source, 256)
                elif not source.pump():
                    sources.remove(source)
            if not ready:
                stream.flush()
            if time.monotonic() >= self._next_round:
                self._round()

        record = self._vitals.exit(code, self._stopped_at)
        self._signal(signal.SIGKILL)  # whatever the rank left behind
        stream.finish()
        with suppress(OSError):
            self._files.write(record)
        return code

    def _exit_code(self) -> int | None:
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def _round(self) -> None:
        now = time.monotonic()
        self._next_round = now + _ROUND_S
        if self._control.is_disconnected():
            self._stopped_at, self._kill_at = self._stopped_at or time.time(), now
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        if self._stopped_at is None:
            self._vitals.look()

    def _stop(self, number: int, _frame: object) -> None:
        if self._stopped_at is None:
            self._stopped_at, self._kill_at = time.time(), time.monotonic() + GRACE_S
        self._control.signalled()
        self._signal(number)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        processes.send(-self._pid, number)
