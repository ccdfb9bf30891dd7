"""Times a step and its phases: with CUDA events on a GPU, where the host runs ahead of the work."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch

from ddp_lab.distributed.instant import Instant


class StepClock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._marks: list[tuple[str | None, Instant]] = []  # a phase and its beginning; None is a pause

    @property
    def started(self) -> Instant:
        return self._marks[0][1]

    def start(self, phase: str) -> None:
        self._marks = [(phase, Instant(self.device))]

    def enter(self, phase: str | None) -> None:
        if phase != self._marks[-1][0]:
            self._marks.append((phase, Instant(self.device)))

    def pause(self) -> None:
        self.enter(None)

    def stop(self) -> Callable[[], dict[str, float]]:
        """Returns what reads this step's times. That waits for a GPU, and may be called during a later step."""
        self.pause()
        return partial(self._read, self._marks)

    def _read(self, marks: list[tuple[str | None, Instant]]) -> dict[str, float]:
        """`step_time_ms` and each phase's part of it. On a GPU, also how long the host spent in each."""
        times: dict[str, float] = defaultdict(float)
        for (phase, begin), (_, end) in pairwise(marks):
            if phase is not None:
                elapsed_ms = end.ms_since(begin)
                times["step_time_ms"] += elapsed_ms
                times[f"{phase}_ms"] += elapsed_ms
                if self.device.type == "cuda":
                    times[f"{phase}_host_ms"] += (end.host_s - begin.host_s) * 1e3
        return {name: round(value, 4) for name, value in times.items()}
