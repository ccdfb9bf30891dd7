"""Logs a line every so many steps."""

from typing import Any

from ddp_lab.core.phrases import step_line
from ddp_lab.core.step import Step
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks


class StepLog(Hooks):
    def __init__(self, ctx: Context, every: int) -> None:
        self._ctx, self._every = ctx, every

    def step_written(self, step: Step, line: dict[str, Any]) -> None:
        done, total = step.index + 1, self._ctx.job.total_steps
        if done in (1, total) or done % self._every == 0:
            self._ctx.log.info(step_line(line, total))
