"""What holds a process up besides its own work, and its memory."""

import gc
import mmap
import os
import time
from contextlib import suppress


class Gauges:
    def __init__(self) -> None:
        self.gc_ms = 0.0
        self._collecting_since = self._memory_due = self._resident_pages = 0.0
        gc.callbacks.append(self._time_collection)
        self._memory = self._scheduler = -1
        with suppress(OSError):
            self._memory = os.open("/proc/self/statm", os.O_RDONLY)
            self._scheduler = os.open("/proc/self/schedstat", os.O_RDONLY)  # of the main thread

    def cpu_wait_ms(self) -> float:
        """How long the main thread has been ready to run while other threads had the cores."""
        return self._second_field(self._scheduler) / 1e6

    def resident_mib(self) -> float:
        """As of at most a quarter of a second ago."""
        now = time.perf_counter()
        if now >= self._memory_due:
            self._memory_due, self._resident_pages = now + 0.25, self._second_field(self._memory)
        return self._resident_pages * mmap.PAGESIZE / 2**20

    @staticmethod
    def _second_field(descriptor: int) -> int:
        try:
            return int(os.pread(descriptor, 128, 0).split()[1])
        except (OSError, IndexError):
            return 0

    def _time_collection(self, phase: str, _info: object) -> None:
        if phase == "start":
            self._collecting_since = time.perf_counter()
        elif self._collecting_since:
            self.gc_ms += (time.perf_counter() - self._collecting_since) * 1e3
