"""Measures how long a rank's device waits for other ranks in a step. The rest of the step is the rank's own work.

Where a model is split, ranks meet at every layer or stage, so a slow one is only a little late each time.
On a GPU each wait costs the host two events, so there only the first steps are all measured, and later every 16th.
"""

import threading
from collections.abc import Callable

from ddp_lab.distributed.instant import Instant
from ddp_lab.recorder.device import Device
from ddp_lab.recorder.threads import background_threads

Spans = list[tuple[Instant, Instant]]
_MAX_SPANS = 8192  # in one step; a long evaluation or generation has more, and then the step is not measured
_FREE_SPANS, _PERIOD = 1000, 16


class Waits:
    def __init__(self, device: Device, cpu_wait_ms: Callable[[], float]) -> None:
        self.is_on = False  # an adapter turns it on
        self._device, self._main = device, threading.main_thread().ident
        self._spans: Spans | None = None
        self._is_open, self._count = False, 0
        self.is_resting = False  # it is on, and leaves this step out
        self._cpu_wait_ms, self._cpu_wait_began = cpu_wait_ms, 0.0
        self.cpu_wait_ms = 0.0  # how much of this step's waits was also a wait for a core, if there is no GPU

    def begin(self) -> Instant | None:
        """Returns what `end` must be given. A wait inside another counts once, and a background thread's not at all."""
        if self._spans is None or self._is_open or self._device.capturing:
            return None
        if (ident := threading.get_ident()) != self._main and ident in background_threads():
            return None
        self._is_open = True
        if self._device.gpu is None:
            self._cpu_wait_began = self._cpu_wait_ms()
        return Instant(self._device.gpu)

    def end(self, began: Instant | None) -> None:
        if began is not None:
            self._is_open = False
            if self._device.gpu is None:
                self.cpu_wait_ms += self._cpu_wait_ms() - self._cpu_wait_began
            if self._spans is not None:
                self._spans.append((began, Instant(self._device.gpu)))
                self._spans = self._spans if len(self._spans) < _MAX_SPANS else None

    def take(self) -> Spans | None:
        """Those of the step that ends, if all were measured."""
        spans, self._spans = self._spans, None
        self._count += len(spans or ())
        return spans

    def step_begins(self, step: int) -> None:
        self.cpu_wait_ms = 0.0
        is_due = self._device.gpu is None or self._count < _FREE_SPANS or step % _PERIOD == 0
        self._spans, self.is_resting = [] if self.is_on and is_due else None, self.is_on and not is_due


def total_ms(spans: Spans | None) -> float | None:
    """Once the device has ended the step. Only a side stream's wait can then be unfinished."""
    return None if spans is None else sum(end.ms_since(began) for began, end in spans if end.has_passed())
