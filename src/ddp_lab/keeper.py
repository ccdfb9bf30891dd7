"""The small process above each rank, under every launcher.

A rank that is killed can report nothing, and a launcher may not tell how it died. So its keeper
writes its log and its exit status, and ends it when the supervisor is gone.
"""

import fcntl
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ddp_lab.runs.folder import RankFiles
from ddp_lab.runs.records import Exit
from ddp_lab.secrets import Secrets

GRACE_S = 2.0  # from SIGTERM to SIGKILL
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def keep(work: Callable[[], int], files: RankFiles, supervisor_pid: int | None) -> int:
    """Run `work` in a child process, and return that's exit status: negative for a signal."""
    output, their_output = os.pipe()
    their_lifeline, lifeline = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until there is a child to pass them to
    pid = os.fork()
    if pid == 0:
        os.close(output)
        os.close(lifeline)
        _become_rank(work, their_output, their_lifeline)
    os.close(their_output)
    os.close(their_lifeline)
    return _Keeper(pid, files, supervisor_pid).watch(output)


def _become_rank(work: Callable[[], int], output: int, lifeline: int) -> None:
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
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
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
    def __init__(self, pid: int, files: RankFiles, supervisor_pid: int | None) -> None:
        self._pid, self._files, self._supervisor_pid = pid, files, supervisor_pid
        self._log = _Log(files.log)
        self._kill_at: float | None = None

    def watch(self, output: int) -> int:
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

        sources = [woken, output]
        while (ended := os.waitpid(self._pid, os.WNOHANG))[0] == 0:
            ready = select.select(sources, [], [], 0.25)[0]
            for source in ready:
                data = os.read(source, 65536)
                if source == output:
                    self._log.write(data)
                if not data:
                    sources.remove(source)
            if not ready:
                self._log.flush()
            if self._supervisor_pid is not None and not _is_alive(self._supervisor_pid):
                self._kill_at = 0.0
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                self._signal(signal.SIGKILL)

        record = Exit(time.time(), os.waitstatus_to_exitcode(ended[1]), stopped=self._kill_at is not None)
        self._signal(signal.SIGKILL)  # whatever the rank left behind
        while select.select([output], [], [], 0)[0] and (data := os.read(output, 65536)):
            self._log.write(data)
        self._log.flush()
        with suppress(OSError):
            self._files.write(record)
        return record.code

    def _stop(self, number: int, _frame: object) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_S
        self._signal(number)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, number)


class _Log:
    """Writes whole lines, so that a secret is never split between two writes. A full disk loses lines only."""

    def __init__(self, path: Path) -> None:
        self._path, self._pending = path, b""
        self._scrub = Secrets(os.environ).scrub
        self._append(b"")

    def write(self, data: bytes) -> None:
        self._pending += data
        end = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
        self._drain(end if len(self._pending) < 2**20 else len(self._pending))

    def flush(self) -> None:
        self._drain(len(self._pending))

    def _drain(self, end: int) -> None:
        if end:
            text, self._pending = self._pending[:end].decode(errors="surrogateescape"), self._pending[end:]
            self._append(self._scrub(text).encode(errors="surrogateescape"))

    def _append(self, data: bytes) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            file.write(data)


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
