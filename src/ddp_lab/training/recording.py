"""Tells the recorder where the steps of the lab's own loop begin and end."""

from typing import Any

from ddp_lab.core.step import Step
from ddp_lab.recorder.observer import Observer
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.wrapper import Wrapper


class LoopHooks(Hooks):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._recorder = observer, observer.recorder
        self._recorder.spares_compiler = True

    def step_begin(self, step: Step) -> None:
        self._recorder.set_patient(False)
        self._recorder.step = step.index
        self._recorder.safely(self._begin)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        self._recorder.safely(self._observer.end_step)

    def train_end(self, model: Wrapper) -> None:
        self._recorder.set_patient(True)
        self._recorder.safely(self._observer.drain)

    def _begin(self) -> None:
        # The ranks come from the all-reduce of the last loss, but have since done unequal work off the clock.
        self._observer.collectives.anchor = self._observer.begin_step("input").began
