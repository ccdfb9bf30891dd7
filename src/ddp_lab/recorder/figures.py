"""A watched script's loss, learning rate, tokens and phases, read without making the host wait for a GPU."""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ddp_lab.core.runs.events import StepEnd
from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.recorder.device import Device, is_plain

_TIMED = ("forward", "backward", "optimizer")
_MAX_NODES = 64  # of a graph, in which the last layer's parameters are near the loss
_ID_TYPES = (torch.int64, torch.int32)


class StepFigures:
    """Of one update on one rank. On a GPU they are complete once the device has reached the update's end."""

    __slots__ = (
        "divisor",
        "learning_rate",
        "loss",
        "padding_tokens",
        "phases_ms",
        "samples",
        "scale",
        "skipped",
        "tokens",
    )

    def __init__(self) -> None:
        self.loss: float | None = None
        self.learning_rate: float | None = None
        self.scale: float | None = None  # of loss scaling
        self.divisor: int | None = 1  # by which a framework divides the gradients; None if they have an unknown factor
        self.skipped = False
        self.samples, self.tokens = 0, 0.0  # NaN once an input did not show its tokens
        self.padding_tokens: int | None = None
        self.phases_ms: dict[str, float] = {}

    def line(self, end: StepEnd, is_warmup: bool) -> str:
        """For metrics_rank{r}.jsonl. It is put together by hand, since this runs on the script's clock."""
        text = (
            f'{{"step": {end.step}, "warmup": {"true" if is_warmup else "false"}, "step_time_ms": {end.time_ms:.4f}, '
            f'"input_ms": {end.input_ms:.4f}, "memory_resident_mib": {end.memory_mib:.1f}'
        )
        for phase, time_ms in self.phases_ms.items():
            if time_ms:
                text += f', "{phase}_ms": {time_ms:.4f}'
        loss = None if self.loss is None or self.divisor is None else self.loss / self.divisor
        if loss is not None and self.scale is not None:
            loss = loss / self.scale if self.scale else math.nan
        for name, value in (("loss", loss), ("learning_rate", self.learning_rate)):
            if value is not None:
                text += f', "{name}": {value:.9g}' if math.isfinite(value) else f', "{name}": null'
        if self.samples:
            text += f', "samples": {self.samples}'
        if self.samples and self.tokens > 0:  # of ranks that share a batch, only one counts it
            text += f', "tokens": {self.tokens:.0f}'
            if self.padding_tokens is not None:
                text += f', "padding_tokens": {self.padding_tokens}'
        return text + (', "skipped": true}' if self.skipped else "}")

    def add_phase(self, phase: str, began: Instant, ended: Instant) -> None:
        # What follows a backward pass is the optimizer's only if no other micro-batch comes after it.
        before_ms = 0.0 if phase == "optimizer" else self.phases_ms.get(phase, 0.0)
        self.phases_ms[phase] = before_ms + ended.ms_since(began)

    def set_scale(self, scale: Any) -> None:
        self.scale = float(scale)

    def add_loss(self, starts_anew: bool, root: torch.Tensor) -> None:
        loss = root.item()
        self.loss = loss if starts_anew or self.loss is None else self.loss + loss

    def set_learning_rate(self, rate: Any) -> None:
        self.learning_rate = float(rate)

    def add_masked(self, positions: int, real: torch.Tensor) -> None:
        self.tokens += int(real)
        self.padding_tokens = (self.padding_tokens or 0) + positions - int(real)

    def add_unless_mask(self, positions: int, highest: torch.Tensor) -> None:
        self.tokens += positions if int(highest) > 1 else math.nan


class Figures:
    """Follows the script, and fills in the figures of the update that is under way."""

    def __init__(self, device: Device) -> None:
        self._device, self._step = device, StepFigures()
        self._phase: tuple[str, Instant] | None = None  # while a timed one runs
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None  # the latest to step
        self._first: weakref.ref[torch.Tensor] | None = None  # of its parameters
        self._witness: torch.Tensor | None = None  # that parameter, if the last backward pass left it a gradient
        self._width: int | None = None  # of unnamed token ids; -1 once it has varied

    def step_ended(self, skipped: bool) -> StepFigures:
        if skipped:
            self._read_learning_rate()
        step, self._step, self._witness = self._step, StepFigures(), None
        step.skipped = skipped
        return step

    def enter(self, phase: str) -> None:
        """Times the phases on a GPU."""
        ending, self._phase = self._phase, None
        if self._device.capturing or not (ending or phase in _TIMED):
            return
        now = Instant(self._device.gpu)
        if phase in _TIMED:
            self._phase = phase, now
        if ending:
            self._device.later(functools.partial(self._step.add_phase, *ending, now), now)

    # The loss

    def loss_scaled(self, scale: torch.Tensor | float) -> None:
        """All of the update's losses are multiplied by this."""
        if not isinstance(scale, torch.Tensor):
            self._step.set_scale(scale)
        elif not self._device.capturing:
            self._device.fetch(scale, self._step.set_scale)

    def gradients_divided(self, divisor: int | None) -> None:
        """By a framework, after the backward pass. None if it applies a factor that is not known."""
        self._step.divisor = divisor

    def backward_begins(self, root: torch.Tensor) -> None:
        """The loss is the sum of the scalars whose gradients the update uses, so not of those that were cleared."""
        if self._device.capturing or (loss := readable(root)) is None or not loss.is_floating_point():
            return
        self._first = self._first or _a_parameter_of(root)  # before any optimizer has stepped
        was_cleared, self._witness = self._witness is not None and self._witness.grad is None, None
        if loss.is_cpu:
            self._step.add_loss(was_cleared, loss)
        else:
            self._device.fetch(loss.detach(), functools.partial(self._step.add_loss, was_cleared))

    def backward_ended(self) -> None:
        first = self._first() if self._first else None
        self._witness = first if first is not None and first.grad is not None else None

    # The learning rate

    def optimizer_begins(self, optimizer: torch.optim.Optimizer) -> None:
        if self._optimizer is None or self._optimizer() is not optimizer:
            trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
            self._optimizer, self._first = weakref.ref(optimizer), next(map(weakref.ref, trained), None)
        self._read_learning_rate()

    def _read_learning_rate(self) -> None:
        optimizer = self._optimizer() if self._optimizer else None
        rate: Any = optimizer.param_groups[0].get("lr") if optimizer and optimizer.param_groups else None
        if isinstance(rate, int | float):
            self._step.set_learning_rate(rate)
        elif is_plain(rate) and rate.numel() == 1 and not self._device.capturing:
            self._device.fetch(rate.detach(), self._step.set_learning_rate)

    # Tokens

    def forward_begins(self, inputs: Any) -> None:
        if self._device.capturing:
            return
        if (batch := _with_input_ids(inputs)) is not None:
            self._count_named(batch["input_ids"], batch.get("attention_mask"))
        elif (tensors := tensors_in(inputs, depth=4)) and tensors[0].dtype in _ID_TYPES:
            self._count_unnamed(tensors[0], tensors[1:])

    def _count_named(self, ids: torch.Tensor, mask: Any) -> None:
        if is_plain(mask) and mask.shape == ids.shape:
            self._device.fetch(mask.count_nonzero(), functools.partial(self._step.add_masked, ids.numel()))
        else:
            self._step.tokens += ids.numel() if mask is None else math.nan

    def _count_unnamed(self, ids: torch.Tensor, others: list[torch.Tensor]) -> None:
        """Rows of ids count only where nothing hints at padding: neither a width that varies, nor a mask."""
        if not is_plain(ids) or ids.dim() != 2 or not ids.numel():
            return
        self._width = ids.size(1) if self._width in (None, ids.size(1)) else -1
        alike = [other for other in others if is_plain(other) and other.shape == ids.shape]
        if self._width < 0 or len(alike) > 1 or (alike and alike[0].dtype not in _ID_TYPES):
            self._step.tokens = math.nan
        elif alike:  # the targets, or a mask
            self._device.fetch(alike[0].max(), functools.partial(self._step.add_unless_mask, ids.numel()))
        else:
            self._step.tokens += ids.numel()


def readable(value: Any) -> torch.Tensor | None:
    """A plain tensor as it is, and of a DTensor that is the same on all ranks this rank's copy."""
    if is_plain(value):
        return value
    placements = getattr(value, "placements", None) if isinstance(value, torch.Tensor) else None
    if placements and all(placement.is_replicate() for placement in placements):
        local = value.detach().to_local()
        return local if is_plain(local) else None
    return None


def _a_parameter_of(root: torch.Tensor) -> weakref.ref[torch.Tensor] | None:
    nodes: list[Any] = [root.grad_fn]
    for _ in range(_MAX_NODES):
        node = nodes.pop() if nodes else None
        if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            return weakref.ref(leaf)
        nodes += [before for before, _ in getattr(node, "next_functions", ()) if before is not None]
    return None


def _with_input_ids(inputs: Any) -> Mapping[str, Any] | None:
    """The keyword arguments, or a batch that was passed whole."""
    for argument in inputs if isinstance(inputs, tuple | list) else (inputs,):
        if type(argument) is not torch.Tensor and isinstance(argument, Mapping):
            for batch in (argument, *argument.values()):
                if isinstance(batch, Mapping) and is_plain(batch.get("input_ids")):
                    return batch
    return None
