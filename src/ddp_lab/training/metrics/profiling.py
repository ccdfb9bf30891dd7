"""The `profile` key."""

from typing import Any

import torch

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.step import Step
from ddp_lab.recorder.tracing import MAX_TRACED_STEPS, make_profiler
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks


def select_profiler(ctx: Context) -> list[Hooks]:
    if ctx.job.profile == "torch":
        return [_Trace(ctx)]
    if ctx.job.profile == "nsys":
        if ctx.device.type != "cuda":
            raise Unsupported("profile=nsys needs a GPU, and there is none here. Use profile=torch.")
        return [_CudaProfilerRange()]
    return []


class _Trace(Hooks):
    """Traces the first measured steps into traces/, where Holistic Trace Analysis expects nothing else."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._last: int | None = None  # of the measured steps, once the first has begun
        self._profiler = make_profiler(on_gpu=ctx.device.type == "cuda")

    def step_begin(self, step: Step) -> None:
        if step.measured is None:
            return
        if self._last is None:  # a resumed job begins anywhere
            self._last = min(self._ctx.job.steps, step.measured + MAX_TRACED_STEPS) - 1
            self._profiler.start()
        elif step.measured <= self._last:
            self._profiler.step()

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        if step.measured is not None and step.measured == self._last:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._ctx.files.new_trace()))


class _CudaProfilerRange(Hooks):
    """For `nsys profile --capture-range=cudaProfilerApi`."""

    _step: Step | None = None

    def step_begin(self, step: Step) -> None:
        if step.measured is not None and self._step is None:
            self._step = step
            torch.cuda.synchronize()
            torch.cuda.profiler.start()

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        if step == self._step:
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()
