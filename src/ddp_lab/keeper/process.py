"""Starts a rank, stays with it, and writes down how it ended."""

import fcntl
import os
import re
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ddp_lab.keeper import GRACE_S
from ddp_lab.keeper.output import Stream
from ddp_lab.runs.folder import RankFiles
from ddp_lab.runs.journal import STACK_SIGNAL, JournalFiles
from ddp_lab.runs.records import Exit

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ROUND_S = 0.5
_SILENT_S = 1.5  # without a heartbeat


class Tether:
    """Ties a keeper to a supervisor on the same host."""

    def __init__(self, supervisor_pid: int | None = None) -> None:
        self._supervisor_pid = supervisor_pid

    def start(self) -> None:
        """The rank was forked, so threads may be started."""

    def is_cut(self) -> bool:
        return self._supervisor_pid is not None and not _is_alive(self._supervisor_pid)

    def signalled(self) -> None:
        """The keeper was told to stop."""


def keep(work: Callable[[], int], files: RankFiles, tether: Tether, *, echo: bool) -> int:
    """Run `work` in a child process, and return that's exit status: negative for a signal."""
    streams = [Stream(files.log, 1), Stream(files.log, 2)] if echo else [Stream(files.log, None)]
    files.reserve_exit()
    their_lifeline, lifeline = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until there is a child to pass them to
    pid = os.fork()
    if pid == 0:
        os.close(lifeline)
        _become_rank(work, streams, their_lifeline)
    for descriptor in (their_lifeline, *(stream.theirs for stream in streams)):
        os.close(descriptor)
    tether.start()
    return _Keeper(pid, files, tether).watch(streams)


def _become_rank(work: Callable[[], int], streams: list[Stream], lifeline: int) -> None:
    status = 1
    try:
        # When the keeper ends, however it does, the kernel kills this process group: a stopped rank
        # and a rank's data-loader workers included, which a watchdog thread would miss.
        os.setsid()
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        os.set_inheritable(lifeline, True)
        if select.select([lifeline], [], [], 0)[0]:
            return
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        os.dup2(streams[0].theirs, 1)
        os.dup2(streams[-1].theirs, 2)
        for stream in streams:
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


class _Keeper:
    def __init__(self, pid: int, files: RankFiles, tether: Tether) -> None:
        self._pid, self._files, self._tether = pid, files, tether
        self._journal = JournalFiles(files.folder, files.rank, pid)
        self._stopped_at: float | None = None
        self._kill_at = float("inf")
        self._next_round = 0.0
        self._memory_kills = [_memory_kills()] * 2  # of the last rounds: a large process takes a while to die
        self._pulse: tuple[int, float] = (0, float("inf"))  # its last change, and when that was noticed

    def watch(self, streams: list[Stream]) -> int:
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

        sources: list[Stream | int] = [woken, *streams]
        while (code := self._exit_code()) is None:
            ready = select.select(sources, [], [], _ROUND_S)[0]
            for source in ready:
                if isinstance(source, int):
                    os.read(source, 256)
                elif not source.pump():
                    sources.remove(source)
            for stream in () if ready else streams:
                stream.flush()
            if time.monotonic() >= self._next_round:
                self._round()

        out_of_memory = code == -signal.SIGKILL and _memory_kills() > self._memory_kills[0]
        record = Exit(time.time(), code, self._stopped_at, out_of_memory)
        self._signal(signal.SIGKILL)  # whatever the rank left behind
        for stream in streams:
            stream.finish()
        with suppress(OSError):
            self._files.write(record)
        return code

    def _exit_code(self) -> int | None:
        pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            return os.waitstatus_to_exitcode(status)
        if pid and self._stopped_at is None:
            self._journal.mark_paused(os.WIFSTOPPED(status))
        return None

    def _round(self) -> None:
        now = time.monotonic()
        self._next_round = now + _ROUND_S
        if self._tether.is_cut():
            self._stopped_at, self._kill_at = self._stopped_at or time.time(), now
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        if _is_alive(self._pid, exiting_counts=False):
            self._memory_kills = [*self._memory_kills[1:], _memory_kills()]
        with suppress(OSError):
            changed = self._journal.pulse.stat().st_mtime_ns
            if changed != self._pulse[0]:
                self._pulse = changed, now
            elif now - self._pulse[1] >= _SILENT_S and self._stopped_at is None:
                self._pulse = changed, float("inf")  # once for each silence
                os.kill(self._pid, STACK_SIGNAL)

    def _stop(self, number: int, _frame: object) -> None:
        if self._stopped_at is None:
            self._stopped_at, self._kill_at = time.time(), time.monotonic() + GRACE_S
        self._tether.signalled()
        self._signal(number)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, number)


def _is_alive(pid: int, exiting_counts: bool = True) -> bool:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return False
    is_exiting = int(fields[6]) & 0x4  # the kernel's PF_EXITING
    return fields[0] != "Z" and (exiting_counts or not is_exiting)


def _memory_kills() -> int:
    """How many processes the kernel has killed for memory on this host, within a cgroup's limit or not."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
