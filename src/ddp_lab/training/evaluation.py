"""Calls a workload's `evaluate` between two steps, so that the training goes on as if it had not."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.step import Step
from ddp_lab.distributed.randomness import random_state, restore_random_state
from ddp_lab.recorder import user_metrics
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.wrapper import Wrapper


class Evaluation(Hooks):
    """It comes after the listeners that measure a step.

    It also keeps `ddp_lab.log` silent in the passes that a resume rehearses, and in those that the checks replay.
    """

    def __init__(self, ctx: Context, workload: Recipe, numerics: Numerics) -> None:
        self._ctx, self._workload, self._numerics = ctx, workload, numerics
        if ctx.job.eval_every and not workload.evaluates():
            ctx.add_note(f"eval_every has no effect, since workload={ctx.job.workload.name} has no evaluate().")

    def model_wrapped(self, model: Wrapper) -> None:
        self._module, self._sink = model.module, user_metrics.send_to(None)

    def train_begin(self, model: Wrapper) -> None:
        user_metrics.send_to(self._sink)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        job, done = self._ctx.job, step.index + 1
        if self._workload.evaluates() and (done == job.total_steps or (job.eval_every and done % job.eval_every == 0)):
            self._evaluate()
        if done == job.total_steps:
            user_metrics.send_to(None)

    def _evaluate(self) -> None:
        ctx = self._ctx
        modes, state = [(module, module.training) for module in self._module.modules()], random_state(ctx.device)
        self._module.eval()
        with torch.no_grad(), self._numerics.autocast():
            found = self._workload.evaluate(ctx, self._module)
        for module, is_training in modes:  # each by itself, since a part may be frozen in evaluation mode
            module.training = is_training
        restore_random_state(state, ctx.device)
        if not isinstance(found, Mapping):
            raise InvalidInput(
                f"evaluate() of workload={ctx.job.workload.name} returned a {type(found).__name__}. "
                'Return the metrics by name, as in {"eval_loss": loss}.'
            )
        user_metrics.log(**found)
        dist.barrier()  # else the next step's time would hold the wait for the slowest evaluation
