"""What can be seen of a rank from outside."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from ddp_lab.core import processes
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.journal import STACK_SIGNAL, JournalFiles
from ddp_lab.core.runs.records import Exit

_SILENT_S = 1.5  # without a heartbeat


class Vitals:
    def __init__(self, pid: int, files: RankFiles) -> None:
        self._pid, self._journal = pid, JournalFiles(files.folder, files.rank, pid)
        self._memory_kills = [_memory_kills()] * 2  # of the last looks: a large process takes a while to die
        self._heartbeat: tuple[int, float] = (0, float("inf"))  # its last change, and when that was noticed
        self._is_paused = False

    def look(self) -> None:
        """Note whether the rank is stopped by a signal, and ask for its stack once its heartbeat stands still."""
        status, now = processes.status(self._pid), time.monotonic()
        if status is None or status.is_exiting:
            return
        self._memory_kills = [*self._memory_kills[1:], _memory_kills()]
        if self._is_paused != (status.state == "T"):
            self._is_paused = not self._is_paused
            self._journal.mark_paused(self._is_paused)
        with suppress(OSError):
            changed = self._journal.heartbeat.stat().st_mtime_ns
            if changed != self._heartbeat[0] or self._is_paused:
                self._heartbeat = changed, now
            elif now - self._heartbeat[1] >= _SILENT_S:
                self._heartbeat = changed, float("inf")  # once for each silence
                os.kill(self._pid, STACK_SIGNAL)

    def exit(self, code: int, stopped_at: float | None) -> Exit:
        return Exit(time.time(), code, stopped_at, code == -signal.SIGKILL and _memory_kills() > self._memory_kills[0])


def _memory_kills() -> int:
    """How many processes the kernel has killed for memory on this host, within a cgroup's limit or not."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
