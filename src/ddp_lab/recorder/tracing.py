"""`profile=torch`: torch's profiler over a few steps of a rank."""

import math
import threading
import time
from contextlib import suppress

import torch
from torch.profiler import ProfilerAction, ProfilerActivity

from ddp_lab.core.phrases import warn
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.recorder.core import Recorder

MAX_TRACED_STEPS = 10  # a real model's trace grows by tens of MiB a step
_MAX_TRACED_S = 60.0  # of a script, which may do anything between two updates


def make_profiler(on_gpu: bool) -> torch.profiler.profile:
    return torch.profiler.profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU],
        # With a schedule the profiler marks each step, and trace tools look for those marks.
        schedule=lambda _step: ProfilerAction.RECORD,
        record_shapes=True,
    )


class ScriptTrace:
    """Traces a watched script's first measured steps. The first update cannot be one, since its start is not known."""

    def __init__(self, recorder: Recorder, files: RankFiles, warmup_steps: int) -> None:
        self._recorder, self._files = recorder, files
        self._first = max(1, warmup_steps)
        self._end = self._first + MAX_TRACED_STEPS
        self._profiler: torch.profiler.profile | None = None
        self._is_starting = False
        self._due: tuple[int, bool] | None = None
        self._thread, self._deadline = 0, math.inf  # only the thread that started a profiler can stop it

    def step_begins(self, index: int, on_gpu: bool) -> None:
        """This comes inside the profiler's range for the optimizer's step, and ranges must nest. So it is put off."""
        self.optimizer_returned()
        self._due = index, on_gpu

    def range_closed(self, name: str) -> None:
        if name.startswith("Optimizer.step#"):
            self.optimizer_returned()
        elif time.monotonic() > self._deadline and not name.startswith("ProfilerStep#"):
            self.finish()

    def optimizer_returned(self) -> None:
        if self._due is None:
            return
        (index, on_gpu), self._due = self._due, None
        if index >= self._end:
            self.finish()
        elif self._profiler is not None:
            self._profiler.step()
        elif index == self._first:
            profiler, self._is_starting = make_profiler(on_gpu), True
            profiler.start()
            self._profiler, self._is_starting = profiler, False
            self._thread, self._deadline = threading.get_ident(), time.monotonic() + _MAX_TRACED_S

    def another_profiler_made(self) -> None:
        """torch runs one profiler at a time, and the script's own comes first."""
        if self._end and not self._is_starting:
            warn(f"The script has a profiler of its own, so profile=torch traces no more of rank {self._files.rank}.")
            self.finish()

    def abandon(self) -> None:
        """The recording has ended, and a profiler that nothing stops would fill the memory."""
        if profiler := self._take():
            with suppress(Exception):
                profiler.stop()

    def finish(self) -> None:
        if profiler := self._take():
            self._recorder.set_patient(True)  # writing a large trace takes long
            try:
                profiler.stop()
                profiler.export_chrome_trace(str(self._files.new_trace()))
            finally:
                self._recorder.set_patient(False)

    def _take(self) -> torch.profiler.profile | None:
        self._end = 0
        if threading.get_ident() != self._thread:
            return None
        profiler, self._profiler = self._profiler, None
        return profiler
