"""Turns what the patches see of a rank's training into steps and phases, and feeds the other parts."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.frames import calling_line
from ddp_lab.core.runs.events import StepEnd
from ddp_lab.core.runs.journal import Form
from ddp_lab.distributed import torch_private
from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.recorder.blocking import Blocking
from ddp_lab.recorder.collectives import Call, Collectives, Purpose
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device
from ddp_lab.recorder.figures import Figures, StepFigures
from ddp_lab.recorder.finiteness import Finiteness
from ddp_lab.recorder.gauges import Gauges
from ddp_lab.recorder.inputs import Epochs, StepInputs
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter
from ddp_lab.recorder.threads import issuing_thread
from ddp_lab.recorder.tracing import ScriptTrace
from ddp_lab.recorder.waits import Waits, total_ms
from ddp_lab.recorder.weights import Weights

PATCH_FRAMES = 2  # at least so many are the lab's own, from a method here up to the patch that led to it
# Within one module these have one group for each size. Its all-reduces may not, since a hook can add its own.
_OF_SHARDS = ("all_gather_into_tensor", "reduce_scatter_tensor")


class _Step:
    __slots__ = ("backwards", "began", "cpu_wait_ms", "gc_ms", "host_ms", "inputs", "optimizer_ms", "reduced")

    def __init__(self, began: Instant, gc_ms: float, cpu_wait_ms: float) -> None:
        self.began, self.gc_ms, self.cpu_wait_ms = began, gc_ms, cpu_wait_ms  # the gauges' readings at that moment
        self.inputs = StepInputs()
        self.host_ms = {"input": 0.0, "forward": 0.0, "backward": 0.0, "between steps": 0.0}
        self.backwards, self.reduced, self.optimizer_ms = 0, False, 0.0


class Observer:
    def __init__(self, recorder: Recorder, on_step: Callable[[StepEnd, StepFigures], None] | None = None) -> None:
        """With `on_step(record, figures)`, optimizers end the steps. Without it, the lab's loop does."""
        self.recorder, self._on_step = recorder, on_step
        self.device, self._gauges = Device(), Gauges()
        self.figures = Figures(self.device) if on_step else None  # the lab's loop has its own
        self.trace: ScriptTrace | None = None
        self.collectives = Collectives(recorder, self.device)
        self.epochs = Epochs(recorder)
        self.adapters: list[Adapter] = []
        self.waits = Waits(self.device, self._gauges.cpu_wait_ms)
        self.data_group: str | None = None  # the ranks that should each have other inputs, where a framework says so
        self.stage: int | None = None  # this rank's first in a pipeline
        self._offered: StepInputs | None = None  # the inputs of the next backward pass, where no framework shows them
        self._sees_inputs = False
        self._leads_the_only_model: bool | None = None
        self.weights = Weights(recorder, self.device, self.collectives, self.adapters)
        self.finiteness = Finiteness(recorder, self.device, self.weights)
        self._step: _Step | None = None
        self._phase_began, self._issued_in_step = 0.0, 0
        self._backward_depth = 0  # reentrant checkpointing calls backward inside backward
        self._backward_line: str | None = None
        self._main_thread = threading.main_thread().ident
        self._stepping: int | None = None  # the id of the outermost optimizer whose step runs
        self._last_stepper: int | None = None
        self._blocking = Blocking(self.collectives)
        recorder.on_heartbeat, recorder.describe_waits = self._on_heartbeat, self._blocking.describe

    def _on_heartbeat(self) -> None:
        self._blocking.tick()
        self.poll()

    def retire(self, adapter: Adapter) -> None:
        """Go on without it, and leave nothing open that it has begun."""
        if adapter in self.adapters:
            self.adapters.remove(adapter)
            self.waits = Waits(self.device, self._gauges.cpu_wait_ms)
            self._stepping, self._sees_inputs = None, False

    def poll(self) -> None:
        self.collectives.poll()
        self.device.poll()

    def drain(self) -> None:
        """Write what a GPU has yet to hand over, unless it is stuck."""
        self._moving_on()
        deadline = time.monotonic() + 1.0
        self.poll()
        while not self.device.is_idle and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()
            if self.device.is_idle:
                self.finiteness.step_ended()
        if self.trace:
            self.trace.finish()

    # Collectives

    def collective_begins(self, signature: Signature, arguments: Sequence[Any]) -> Call | None:
        if self.device.capturing:
            return None
        if not self._backward_depth:
            self._moving_on()
        elif signature.op == "all_reduce":
            for adapter in self.adapters:
                if call := adapter.bucket_begins(signature, arguments, self._backward_line):
                    return call
        tensors = signature.tensors_in(arguments)
        if tensors and torch_private.is_fake(tensors[0]):
            return None
        if on_gpu := bool(tensors) and tensors[0].is_cuda:
            self.device.adopt(tensors[0].device)
        purpose = self._purpose(signature, arguments)
        is_one_of_many = on_gpu and purpose is not None and purpose.module is not None
        if not (self._backward_depth or is_one_of_many):
            self.collectives.poll()
        if purpose and purpose.forms is not None and signature.op in _OF_SHARDS and sys.exception() is None:
            key = signature.op, tensors[0].shape, tensors[0].dtype, purpose.where, purpose.backward, get_ident()
            if (form := purpose.forms.get(key)) is None:
                form = purpose.forms[key] = self._describe(signature, arguments, tensors, on_gpu, purpose)
        else:
            form = self._describe(signature, arguments, tensors, on_gpu, purpose)
        # A step's first ones show a rank that begins late.
        is_timed = not (is_one_of_many and self.waits.is_resting and self._issued_in_step >= 2)
        call = self.collectives.issuing(form, is_timed)
        self._issued_in_step += 1
        if self._step is not None and not (purpose or self._backward_depth) and signature.op.startswith("all_reduce"):
            self._reduced_by_hand(self._step, call, tensors)
        if not (form.is_async or (on_gpu and purpose)):  # a framework's may have a stream that holds nothing up
            call.wait_began = self.waits.begin()
        return call

    def _describe(
        self,
        signature: Signature,
        arguments: Sequence[Any],
        tensors: list[torch.Tensor],
        on_gpu: bool,
        purpose: Purpose | None,
    ) -> Form:
        thread = None if get_ident() == self._main_thread else issuing_thread()
        where = (purpose.where if purpose else None) or calling_line(PATCH_FRAMES)
        # A GPU's backward pass runs on a thread of its own, which has no Python frames.
        where = where or (thread.origin if thread else self._backward_line)
        return self.collectives.describe(signature, arguments, tensors, on_gpu, purpose, where, thread)

    def collective_issued(self, call: Call | None, result: Any) -> None:
        if call is not None:
            self.waits.end(call.wait_began)
            self.collectives.issued(call, result)

    def _purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        for adapter in self.adapters:
            if purpose := adapter.purpose(signature, arguments):
                return purpose
        return None

    def _moving_on(self) -> None:
        for adapter in self.adapters:
            adapter.moving_on()

    def _reduced_by_hand(self, step: _Step, call: Call, tensors: list[torch.Tensor]) -> None:
        if step.backwards and not self.recorder.step:
            self.weights.after_first_backward(tensors, call)
        elif not step.backwards and call.form.op == "all_reduce":
            if self.recorder.step:
                self.weights.between_steps(tensors[0])
            if tensors[0].numel() == 1:  # perhaps the loss, for a guard against NaN
                self.finiteness.look_at("all-reduced value", tensors[0])
                self.finiteness.backward_ended(-1, call.form.where)

    # Forward and backward passes

    @property
    def in_backward(self) -> bool:
        return self._backward_depth > 0

    def forward_begins(self, inputs: Any, group: str | None, model: int) -> None:
        """Of a whole model, known by its id, for which the other ranks of `group` should have other inputs.

        `inputs` has the keyword arguments as one mapping, since their names tell tokens from padding.
        """
        self.recorder.progress += 1
        if not self._backward_depth:
            self._moving_on()
            if torch.is_grad_enabled():
                self._sees_inputs, self._offered = True, None
                taken = self.enter_phase("forward").inputs
                self.data_group = group if taken.model is None else self.data_group
                taken.add(inputs, model, self.recorder.step, self.device)
                if self.figures and taken.model == model:
                    self.figures.forward_begins(inputs)

    def offer_inputs(self, batch: Any) -> None:
        """It counts if a backward pass follows, and no framework shows what its model is given."""
        if not self._sees_inputs:
            self._offered = StepInputs()
            self._offered.add(batch, 0, self.recorder.step, self.device)

    def backward_begins(self, roots: Any) -> None:
        self._backward_depth += 1
        if self._backward_depth == 1:
            self._backward_line = calling_line(PATCH_FRAMES)
            self._take_offer(self.enter_phase("backward"))
            self.epochs.trained()
            for root in tensors_in(roots):
                if root.is_cuda:
                    self.device.adopt(root.device)
                if root.numel() == 1:
                    self.finiteness.look_at("loss", self.weights.held(root))
                    if self.figures:
                        self.figures.backward_begins(root)

    def _take_offer(self, step: _Step) -> None:
        offered, self._offered = self._offered, None
        if offered is not None:
            self.device.later(lambda: step.inputs.merge(offered))

    def backward_ended(self, roots: Any, succeeded: bool) -> None:
        self._backward_depth -= 1
        if self._backward_depth:
            return
        step = self.enter_phase("optimizer")
        self.finiteness.backward_ended(step.backwards, self._backward_line)
        step.backwards += 1
        if self.figures:
            self.figures.backward_ended()
        # An optimizer that runs several backward passes itself, as L-BFGS does, needs each reduced.
        for adapter in self.adapters if succeeded else ():
            if adapter.backward_ended(roots, self._backward_line, counts=self._stepping is None):
                step.reduced = True
                if not self.device.capturing:
                    self.collectives.anchor = Instant(self.device.gpu)
        if succeeded and self.device.gpu is None:
            self.collectives.gradients_ended()
        else:
            self.poll()

    # Input

    def loading_begins(self) -> str | None:
        """Returns the phase to go back to."""
        self.recorder.progress += 1
        phase = self.recorder.phase
        if phase == "input" or get_ident() != self._main_thread:  # a thread only prefetches
            return None
        if self._step is None:
            self.recorder.phase = "input"
        else:
            self.enter_phase("input")
        return phase

    def loading_ended(self, phase: str | None) -> None:
        if phase is not None and self._step is None:
            self.recorder.phase = phase
        elif phase is not None:
            self.enter_phase(phase)

    # Steps

    def optimizer_begins(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.update_begins(optimizer):
            return
        if self.figures:
            self.figures.optimizer_begins(optimizer)
        if optimizer not in self.weights.optimizers:
            self.weights.optimizers[optimizer] = None
            if self._on_step:
                self.weights.take(-1, None)

    def update_begins(self, updater: object) -> bool:
        """Of an optimizer, or of a framework that runs one. Returns whether it is the outermost."""
        if is_outermost := self._stepping is None and not self._backward_depth:
            self._stepping = id(updater)
        return is_outermost

    def update_ended(self, updater: object, skipped: bool = False) -> None:
        if self._stepping != id(updater):
            return
        self._stepping = None
        # Of several optimizers after one backward pass, the first ends the step.
        if self._on_step and ((self._step and self._step.backwards) or self._last_stepper in (None, id(updater))):
            self._last_stepper = id(updater)
            self.end_step(skipped)

    def scaler_updated(self) -> None:
        """If no optimizer has run since the backward pass, the gradients overflowed."""
        if self._on_step and self._step and self._step.backwards and self._stepping is None:
            self.end_step(skipped=True)

    def begin_step(self, phase: str) -> _Step:
        began = Instant(None if self.device.capturing else self.device.gpu)
        self._step = _Step(began, self._gauges.gc_ms, self._gauges.cpu_wait_ms())
        self.recorder.phase, self._phase_began = phase, began.host_s
        self._issued_in_step = 0
        self.waits.step_begins(self.recorder.step)
        return self._step

    def end_step(self, skipped: bool = False) -> None:
        recorder, step, index = self.recorder, self.enter_phase("between steps"), self.recorder.step
        if not step.backwards:  # some of a pipeline's schedules compute gradients without torch's backward()
            self._take_offer(step)
        self.finiteness.backward_ended(step.backwards - 1, self._backward_line)  # what was reduced after that pass
        waits, idle_cpu_wait_ms = self.waits.take(), self.waits.cpu_wait_ms
        following = self.begin_step("between steps")
        self.waits.step_begins(index + 1)
        if not step.reduced:
            self.collectives.anchor = following.began
        now, where = time.time(), self._backward_line
        reductions = max([adapter.step_ended() for adapter in self.adapters], default=0)
        gauges = (following.gc_ms - step.gc_ms, following.cpu_wait_ms - step.cpu_wait_ms, self._gauges.resident_mib())
        busy_cpu_wait_ms = None if waits is None or self.device.gpu else round(gauges[1] - idle_cpu_wait_ms, 3)

        group = self.data_group if self._sees_inputs else self.weights.group_reducing_by_hand
        counts_samples, stage = self._on_step is not None and self._counts_samples(group), self.stage
        figures = self.figures and self.figures.step_ended(skipped)

        def write() -> None:
            inputs, times = step.inputs, (following.began.ms_since(step.began), *step.host_ms.values(), *gauges)
            data = group, inputs.elements, inputs.hash if group else None
            record = StepEnd._make(
                (now, index, *times, reductions, *data, where, total_ms(waits), stage, busy_cpu_wait_ms)
            )
            recorder.journal.step(record)
            if self._on_step and figures:
                if not figures.phases_ms:  # there is no GPU, so the host's times are the true ones
                    figures.phases_ms = {
                        "forward": record.forward_ms,
                        "backward": record.backward_ms,
                        "optimizer": step.optimizer_ms,
                    }
                figures.samples = inputs.samples * counts_samples
                self._on_step(record, figures)

        if not self.device.capturing:
            self.device.later(write)
        self.poll()
        self.finiteness.step_ended()
        if index % self.weights.period == 0:
            self.weights.take(index, calling_line() if self._on_step else None)
        recorder.step += 1
        if self.trace and not self.device.capturing:
            self.trace.step_begins(recorder.step, self.device.gpu is not None)
            if skipped:  # no optimizer has run
                self.trace.optimizer_returned()

    def _counts_samples(self, group: str | None) -> bool:
        """Ranks that share a batch must count it once. So of all groups that divide the data, rank 0's does."""
        if group is not None:
            return 0 in self.collectives.members[group]
        if self._leads_the_only_model is None and dist.is_initialized():
            model_ranks = math.prod(adapter.model_ranks() for adapter in self.adapters)
            self._leads_the_only_model = dist.get_rank() == 0 and model_ranks == dist.get_world_size()
        return bool(self._leads_the_only_model)

    def enter_phase(self, phase: str) -> _Step:
        """Book the time since the last call on the phase that ends. The first training begins the first step."""
        recorder, now = self.recorder, time.perf_counter()
        recorder.progress += 1
        if self.device.gpu and self.figures:
            self.figures.enter(phase)
        if self._step is None:
            return self.begin_step(phase)
        if recorder.phase in self._step.host_ms:
            self._step.host_ms[recorder.phase] += (now - self._phase_began) * 1e3
        elif recorder.phase == "optimizer":  # only the last counts, since another micro-batch came after the others
            self._step.optimizer_ms = (now - self._phase_began) * 1e3
        recorder.phase, self._phase_began = phase, now
        return self._step
