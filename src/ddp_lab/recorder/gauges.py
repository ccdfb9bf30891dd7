"""What holds a process up besides its own work, and its memory."""

import functools
import gc
import itertools
import mmap
import os
import time
from collections import deque
from contextlib import suppress

from ddp_lab.core.frames import raised_by_signal


class Gauges:
    def __init__(self) -> None:
        self._gc_ms = self._memory_due = self._resident_pages = 0.0
        # The collector calls `callback("start" or "stop", info)`, and swallows what that raises. In a callback written
        # in Python, a signal that came during the collection would have its handler run, and a Ctrl-C would be lost.
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        clocks = type("Clocks", (), {"start": _clock_sum(self._starts), "stop": _clock_sum(self._stops)})
        gc.callbacks.append(functools.partial(getattr, clocks()))
        self._memory = self._scheduler = -1
        with suppress(OSError):
            self._memory = os.open("/proc/self/statm", os.O_RDONLY)
            self._scheduler = os.open("/proc/self/schedstat", os.O_RDONLY)  # of the main thread

    @property
    def gc_ms(self) -> float:
        """The time of all garbage collections so far, but for one that is under way."""
        self._gc_ms = max(self._gc_ms, (self._stops[0] - self._starts[0]) / 1e6)
        return self._gc_ms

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
        except (OSError, IndexError) as error:
            if raised_by_signal(error):
                raise
            return 0


def _clock_sum(latest: deque[int]) -> property:
    """Each time that it is read, it adds the time to a sum, and puts that sum in `latest`. It runs no Python code."""
    sums = itertools.accumulate(iter(time.perf_counter_ns, None))
    return property(functools.partial(next, map(latest.append, sums)))
