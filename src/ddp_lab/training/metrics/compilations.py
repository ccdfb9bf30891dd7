"""Marks the steps in which torch.compile was at work, so that none passes for an ordinary measured step."""

import time
from typing import Any

from ddp_lab.core.phrases import name_some
from ddp_lab.core.step import Step
from ddp_lab.distributed.torch_private import around_compilations
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.wrapper import Wrapper


class Compilations(Hooks):
    """Adds `compile_ms` to the line of such a step. It also sees what a workload compiles by itself."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._began = self._spent_s = 0.0
        self._measured: list[int] = []

    def train_begin(self, model: Wrapper) -> None:
        around_compilations(self._begin, self._end)

    def step_begin(self, step: Step) -> None:
        self._spent_s = 0.0

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        if self._spent_s:
            metrics["compile_ms"] = round(self._spent_s * 1e3, 4)
            if step.measured is not None:
                self._measured.append(step.index)

    def train_end(self, model: Wrapper) -> None:
        if not self._measured:
            return
        steps = name_some([str(index) for index in self._measured])
        self._ctx.add_note(
            f"torch.compile was at work in measured step{'s' if self._measured[1:] else ''} {steps}. The times and "
            "rates include such steps. env.TORCH_LOGS=recompiles logs the cause, "
            f"and warmup_steps={self._measured[-1] + 1} would cover it."
        )

    def _begin(self) -> None:
        self._began = time.perf_counter()

    def _end(self) -> None:
        self._spent_s += time.perf_counter() - self._began
