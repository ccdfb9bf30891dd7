"""`verify`: compares one reduced gradient with that of one process that replays every rank's micro-batches.

One large batch would be no reference for a model with dropout or BatchNorm. So each micro-batch is
replayed alone, with the random state that its rank had, on a copy of the model that DDP never saw.
The step only sets things aside; the replay waits until the training is over.
"""

import copy
import math
import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.context import Context
from ddp_lab.hooks import Hooks, Step
from ddp_lab.torch_private import map_tensors
from ddp_lab.training.comm_hooks import POWERSGD_FIRST_STEP
from ddp_lab.training.numerics import Numerics
from ddp_lab.workload import Batch, TrainingWorkload

NAME = "gradient_matches"
_Gradients = dict[str, torch.Tensor]


@dataclass
class _MicroStep:
    data: Any
    weight: int
    random_state: tuple[Any, ...]


class GradientCheck(Hooks):
    def __init__(self, ctx: Context, workload: TrainingWorkload, numerics: Numerics) -> None:
        self._ctx, self._workload, self._numerics = ctx, workload, numerics
        job = ctx.job
        # Only PowerSGD's first compressed reduction has a closed form; the later ones carry its error on.
        self._projected = (
            job.comm_hook == "powersgd"
            and job.total_steps > POWERSGD_FIRST_STEP
            and (job.no_sync or job.grad_accum == 1)
        )
        # Step 1 is the first with DDP's final buckets.
        self._step = POWERSGD_FIRST_STEP if self._projected else min(1, job.total_steps - 1)
        self._micro_steps: list[_MicroStep] = []
        self._copy: torch.nn.Module | None = None
        self._reduced: _Gradients = {}
        self._loss_scale = 1.0
        self._obstacle: str | None = None

    def train_begin(self, model: DistributedDataParallel) -> None:
        self._module = model.module

    def step_begin(self, step: Step) -> None:
        if step.index != self._step:
            return
        self._micro_steps = []
        if self._ctx.rank == 0:
            try:
                self._copy = copy.deepcopy(self._module).cpu()
            except Exception as error:
                self._obstacle = f"the model cannot be copied ({error})"

    def forward_begin(self, step: Step, batch: Batch) -> None:
        if step.index == self._step:
            data = map_tensors(torch.clone, batch.data)  # the forward pass may change it in place
            self._micro_steps.append(_MicroStep(data, batch.weight, _random_state(self._ctx.device)))

    def gradients_ready(self, step: Step, loss_scale: float) -> None:
        if step.index == self._step and self._ctx.rank == 0:
            self._loss_scale = loss_scale
            self._reduced = {name: grad.to("cpu", copy=True) for name, grad in _gradients(self._module).items()}

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        if step.index == self._step and metrics.get("skipped"):  # an overflow under loss scaling: try the next
            self._step += 1

    def train_end(self, model: DistributedDataParallel) -> None:
        ctx = self._ctx
        for micro_step in self._micro_steps:
            micro_step.data = map_tensors(lambda tensor: tensor.cpu(), micro_step.data)
        try:
            message: bytes | str = pickle.dumps(self._micro_steps)
        except Exception as error:
            message = f"a batch cannot be pickled ({error})"
        messages: list[Any] = [None] * ctx.world_size
        dist.gather_object(message, messages if ctx.rank == 0 else None, dst=0)
        if ctx.rank == 0:
            obstacle = self._obstacle or next((text for text in messages if isinstance(text, str)), None)
            if self._step >= ctx.job.total_steps:
                obstacle = "the loss scaler skipped every update that was tried; use more steps"
            if obstacle:
                ctx.add_check(NAME, None, f"Not checked: {obstacle}.")
            else:
                self._judge([micro_step for message in messages for micro_step in pickle.loads(message)])
        ctx.wait_for_all()

    def _judge(self, micro_steps: list[_MicroStep]) -> None:
        expected, spreads = self._replay(micro_steps)
        if not all(math.isfinite(spread) for spread in spreads.values()):
            self._ctx.add_check(NAME, None, f"Not checked: one process's gradient at step {self._step} is not finite.")
            return
        reduced = {name: self._reduced.get(name, torch.zeros(())).expand_as(g) for name, g in expected.items()}
        limit = self._tolerance(len(micro_steps))
        if self._projected:
            error, what = projection_error(reduced, expected), "a projection of one process's"
        else:
            error, worst = worst_error(reduced, expected, spreads, self._resolution(len(micro_steps)))
            what = f"one process's in {worst}" if error > 0 else "one process's"
        detail = f"At step {self._step} the reduced gradient differs from {what} by {error:.2g} (limit {limit:.2g})."
        self._ctx.add_metrics(gradient_error=error)
        self._ctx.add_check(NAME, error <= limit, detail, step=self._step)

    def _replay(self, micro_steps: list[_MicroStep]) -> tuple[_Gradients, dict[str, float]]:
        """The gradient of the global mean loss, and for each parameter the root of its parts' squared norms."""
        assert self._copy is not None
        ctx, model = self._ctx, self._copy.to(self._ctx.device)
        self._copy = None
        terms = max(1, sum(micro_step.weight for micro_step in micro_steps))
        total = {name: torch.zeros(p.shape, device=ctx.device) for name, p in model.named_parameters()}
        squares = dict.fromkeys(total, 0.0)
        # At the magnitude that the ranks had, so that 16-bit gradients round alike.
        magnitude = self._loss_scale * ctx.world_size
        for micro_step in micro_steps:
            model.zero_grad()
            data = self._numerics.place(micro_step.data)
            _restore_random_state(micro_step.random_state, ctx.device)
            with self._numerics.autocast():
                mean = self._workload.loss(model, data)
            (mean.float() * (micro_step.weight / terms * magnitude)).backward()
            for name, gradient in _gradients(model).items():
                total[name].add_(gradient, alpha=1 / magnitude)
                squares[name] += (_norm(gradient) / magnitude) ** 2
        return {name: g.cpu() for name, g in total.items()}, {name: s**0.5 for name, s in squares.items()}

    def _tolerance(self, parts: int) -> float:
        ctx = self._ctx
        # A GPU's kernels add in no fixed order, and in a short format that shows.
        computed_in = ctx.precision.autocast or ("float16" if ctx.precision.tf32 else ctx.precision.parameters)
        reordering = 4 * torch.finfo(getattr(torch, computed_in)).eps if ctx.device.type == "cuda" else 0.0
        return max(1e-3 if self._projected else 1e-4, rounding_error(ctx, parts) + reordering)

    def _resolution(self, parts: int) -> float:
        """What an element can lose by underflow in float16."""
        if self._ctx.job.comm_hook != "fp16" and self._ctx.dtype != torch.float16:
            return 0.0
        return 2.0**-24 * math.sqrt(parts) / self._loss_scale


def rounding_error(ctx: Context, parts: int) -> float:
    """The relative error to allow a sum of `parts` gradients, in the weights' dtype or the comm hook's."""
    on_the_wire = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(ctx.job.comm_hook or "", ctx.dtype)
    return max(torch.finfo(ctx.dtype).eps, torch.finfo(on_the_wire).eps) * (1 + math.sqrt(parts))


def worst_error(
    reduced: _Gradients, expected: _Gradients, spreads: dict[str, float], resolution: float = 0.0
) -> tuple[float, str]:
    """The largest relative error of any parameter's gradient, and that parameter."""
    # Rounding errors go with the size of the parts, which may cancel in the sum.
    scales = {name: max(_norm(gradient), spreads[name]) for name, gradient in expected.items()}
    # A gradient that is zero but for rounding, as of a bias before a softmax, is judged against the rest.
    typical = math.sqrt(sum(s**2 for s in scales.values()) / max(1, sum(g.numel() for g in expected.values())))
    errors = {}
    for name, gradient in expected.items():
        root = math.sqrt(gradient.numel())
        difference = _norm(reduced[name] - gradient) - resolution * root
        scale = max(scales[name], 0.01 * typical * root, 1e-30)
        errors[name] = max(0.0, difference) / scale if math.isfinite(difference) else math.inf
    worst = max(errors, key=errors.__getitem__)
    return errors[worst], worst


def projection_error(reduced: _Gradients, expected: _Gradients) -> float:
    """PowerSGD gives an orthogonal projection P of the gradient G, so <P, G> must equal <P, P>."""
    along = sum(float((reduced[name].double() * gradient).sum()) for name, gradient in expected.items())
    square = sum(float(gradient.double().square().sum()) for gradient in reduced.values())
    return abs(along - square) / square if 0 < square < math.inf else math.inf


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _gradients(model: torch.nn.Module) -> _Gradients:
    return {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}


def _random_state(device: torch.device) -> tuple[Any, ...]:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_device


def _restore_random_state(state: tuple[Any, ...], device: torch.device) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[3], device)
