"""`verify`: compares one reduced gradient with that of one process that replays every rank's micro-batches.

The step only sets things aside; the replay waits until the training is over.
"""

import math
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.agreement import LEAST_LIMIT, describe, percent, relative_errors
from ddp_lab.core.step import Step
from ddp_lab.distributed.comm_hooks import POWERSGD_FIRST_STEP
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.distributed.randomness import random_state
from ddp_lab.distributed.torch_private import version_of
from ddp_lab.training.batch import Batch
from ddp_lab.training.checks.replay import MicroStep, Shelf, Snapshot, Tensors, norm
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.wrapper import Wrapper

NAME = "gradient_matches"
_VERIFIED_BY_DEFAULT_MIB = 256
_Copy = Callable[[torch.Tensor], torch.Tensor]


def decide_on_check(ctx: Context, name: str, weight_bytes: int) -> bool:
    """Whether to run a check that needs copies of the model. One that is left out by default is shown as not run."""
    if ctx.job.verify is None and weight_bytes > _VERIFIED_BY_DEFAULT_MIB * 2**20:
        ctx.add_check(name, None, f"Not run: the model has more than {_VERIFIED_BY_DEFAULT_MIB} MiB. Use verify=true.")
        return False
    return ctx.job.verify is not False


class GradientCheck(Hooks):
    def __init__(self, strategy: Strategy, workload: Recipe) -> None:
        self._ctx, self._strategy, self._workload = strategy.ctx, strategy, workload
        job = strategy.ctx.job
        # Only PowerSGD's first compressed reduction has a closed form; the later ones carry its error on.
        self._projected = (
            job.comm_hook == "powersgd"
            and job.total_steps > POWERSGD_FIRST_STEP
            and (job.no_sync or job.grad_accum == 1)
        )
        # Step 1 is the first with DDP's final buckets.
        self._step = POWERSGD_FIRST_STEP if self._projected else min(1, job.total_steps - 1)
        self._micro_steps: list[MicroStep] = []
        self._obstacle: str | None = None
        self._clone: _Copy = torch.clone

    def step_begin(self, step: Step) -> None:
        if step.index > self._step and not self._micro_steps:  # the job was resumed beyond it
            if self._ctx.job.comm_hook == "powersgd":
                self._obstacle = "after a resume, PowerSGD carries an error from before the checkpoint"
            else:
                self._step = step.index
        if step.index != self._step:
            return
        self._micro_steps, self._clone = [], once_a_tensor(torch.clone)
        weights = self._strategy.whole_weights()
        if self._ctx.rank == 0:
            try:
                self._snapshot = Snapshot(self._workload, self._strategy.plain_copy(), weights)
            except Exception as error:
                self._obstacle = f"the model cannot be set aside ({error})"
        dist.barrier()  # else the others would wait for rank 0 with their clocks running

    def forward_begin(self, step: Step, batch: Batch) -> None:
        if step.index == self._step:
            data = map_tensors(self._clone, batch.data)  # the forward pass may change it in place
            self._micro_steps.append(MicroStep(data, batch.weight, random_state(self._ctx.device)))

    def gradients_ready(self, step: Step, loss_scale: float) -> None:
        if step.index != self._step:
            return
        gradients = self._strategy.whole_gradients()
        if self._ctx.rank == 0:
            try:
                self._reduced, self._loss_scale = Shelf(gradients), loss_scale
            except (OSError, RuntimeError) as error:
                self._obstacle = f"the gradient cannot be set aside ({error})"

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        self._clone = torch.clone  # lets go of the step's batches
        if step.index == self._step and metrics.get("skipped"):  # an overflow under loss scaling: try the next
            self._step += 1

    def train_end(self, model: Wrapper) -> None:
        ctx = self._ctx
        try:
            message: bytes | str = pickle.dumps(map_tensors(once_a_tensor(torch.Tensor.cpu), self._micro_steps))
        except Exception as error:
            message = f"a batch cannot be pickled ({error})"
        messages: list[Any] = [None] * ctx.world_size
        dist.gather_object(message, messages if ctx.rank == 0 else None, dst=0)
        if ctx.rank == 0:
            obstacle = self._obstacle or next((text for text in messages if isinstance(text, str)), None)
            if self._step >= ctx.job.total_steps:
                obstacle = "the loss scaler skipped every update that was tried; use more steps"
            if obstacle := obstacle or self._judge([pickle.loads(message) for message in messages]):
                ctx.add_check(NAME, None, f"Not checked: {obstacle}.")
        ctx.wait_for_all()

    def _judge(self, ranks: list[list[MicroStep]]) -> str | None:
        """Add the check, or say why there can be none."""
        ctx, strategy, parts = self._ctx, self._strategy, sum(map(len, ranks))
        try:
            reference = self._snapshot.replay(ranks, strategy, self._loss_scale * strategy.divisor)
        except Exception as error:
            return f"one process cannot replay the step ({type(error).__name__}: {error})"
        if not all(math.isfinite(spread) for spread in reference.spreads.values()):
            return f"one process's gradient at step {self._step} is not finite"
        if reference.drew_randomly and ctx.job.compile:
            return "a compiled model draws other random numbers than its replay; check with compile=false"
        trained = {name for name, p in strategy.model.module.named_parameters() if p.requires_grad}
        expected = {name: gradient for name, gradient in reference.gradients.items() if name in trained}
        found = self._reduced.take(ctx.device)
        reduced = {name: found[name] if name in found else torch.zeros_like(g) for name, g in expected.items()}
        limit = self._tolerance(parts)
        if self._projected:
            difference = projection_error(reduced, expected)
            detail = (
                f"At update {self._step}, the gradient differs from a projection of one process's by "
                f"{percent(difference)} (rounding explains {percent(limit)})."
            )
        else:
            errors = gradient_errors(reduced, expected, reference.spreads, self._resolution(parts))
            difference = max(errors.values())
            detail = describe(self._step, "gradients", errors, dict.fromkeys(errors, limit), "one process's")
        ctx.add_metrics(gradient_error=difference)
        ctx.add_check(NAME, difference <= limit, detail, step=self._step)
        return None

    def _tolerance(self, parts: int) -> float:
        ctx = self._ctx
        # Another order of additions, or a loss weight that differs in its last bit, rounds differently.
        reordering = 4 * torch.finfo(getattr(torch, ctx.precision.rounds_like)).eps
        return max(
            1e-3 if self._projected else LEAST_LIMIT, rounding_error(ctx, parts, self._strategy.sum_dtype) + reordering
        )

    def _resolution(self, parts: int) -> float:
        """What an element can lose by underflow in float16."""
        if self._ctx.job.comm_hook != "fp16" and self._strategy.sum_dtype != torch.float16:
            return 0.0
        return 2.0**-24 * math.sqrt(parts) / self._loss_scale


def once_a_tensor(copy: _Copy) -> _Copy:
    """A batch that serves in every micro-step is copied, and later sent, only once."""
    copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def copy_once(tensor: torch.Tensor) -> torch.Tensor:
        key = id(tensor), version_of(tensor)
        if key not in copies:
            copies[key] = tensor, copy(tensor)  # holding the original keeps its id from being used again
        return copies[key][1]

    return copy_once


def rounding_error(ctx: Context, parts: int, summed_in: torch.dtype | None = None) -> float:
    """The relative error to allow a sum of `parts` gradients, in the weights' dtype or the comm hook's."""
    on_the_wire = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(ctx.job.comm_hook or "", summed_in or ctx.dtype)
    return max(torch.finfo(ctx.dtype).eps, torch.finfo(on_the_wire).eps) * (1 + math.sqrt(parts))


def gradient_errors(
    reduced: Tensors, expected: Tensors, spreads: dict[str, float], resolution: float = 0.0
) -> dict[str, float]:
    """The relative error of each parameter's gradient."""
    sizes = {name: gradient.numel() for name, gradient in expected.items()}
    differences = {name: norm(reduced[name] - expected[name]) - resolution * math.sqrt(sizes[name]) for name in sizes}
    # Rounding errors go with the size of the parts, which may cancel in the sum.
    return relative_errors(differences, {name: max(norm(expected[name]), spreads[name]) for name in sizes}, sizes)


def worst_error(reduced: Tensors, expected: Tensors, spreads: dict[str, float]) -> tuple[float, str]:
    """The largest of those, and its parameter."""
    return max((error, name) for name, error in gradient_errors(reduced, expected, spreads).items())


def projection_error(reduced: Tensors, expected: Tensors) -> float:
    """PowerSGD gives an orthogonal projection P of the gradient G, so <P, G> must equal <P, P>."""
    along = sum(float((reduced[name].double() * gradient).sum()) for name, gradient in expected.items())
    square = sum(float(gradient.double().square().sum()) for gradient in reduced.values())
    return abs(along - square) / square if 0 < square < math.inf else math.inf
