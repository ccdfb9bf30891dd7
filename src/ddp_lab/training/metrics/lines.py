"""Ends each step: completes its line with what the device measured, and writes it."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.threads import side_thread

Figures = Callable[[], dict[str, float]]  # waits until the device has finished the step


class Lines:
    """With `ahead` a thread does the waiting, and the host goes on to queue the next step, but no more than that.

    A GPU whose queue has run empty stands idle whenever the host is briefly the slower of the two.
    """

    def __init__(self, ctx: Context, hooks: AllHooks, *, ahead: bool) -> None:
        self._ctx, self._hooks = ctx, hooks
        self._thread = side_thread(ctx.device, "lines") if ahead else None
        self._writing: futures.Future[None] | None = None

    def end_step(self, step: Step, metrics: dict[str, Any], figures: Figures) -> None:
        if self._thread is None:
            metrics |= figures()
            self._hooks.emit(Hooks.step_end, step, metrics)
            self._write(step, metrics)
        else:
            self._hooks.emit(Hooks.step_end, step, metrics)
            self.catch_up()
            self._writing = self._thread.submit(lambda: self._write(step, metrics | figures()))

    def catch_up(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def close(self) -> None:
        """After an error too, the last finished step gets its line, unless the device is stuck."""
        if self._thread is not None:
            futures.wait(filter(None, [self._writing]), timeout=1)
            self._thread.shutdown(wait=False)

    def _write(self, step: Step, line: dict[str, Any]) -> None:
        self._ctx.files.add_step(line)
        self._hooks.emit(Hooks.step_written, step, line)


def fetch(device: torch.device, **scalars: torch.Tensor) -> Figures:
    """Queues their copies to the host now. Read later, they would wait for all that is queued by then."""
    copies = {name: scalar.to("cpu", non_blocking=device.type == "cuda") for name, scalar in scalars.items()}
    copied = torch.cuda.Event(blocking=True) if device.type == "cuda" else None  # it waits without spinning
    if copied is not None:
        copied.record()

    def read() -> dict[str, float]:
        if copied is not None:
            copied.synchronize()
        return {name: copy.item() for name, copy in copies.items()}

    return read
