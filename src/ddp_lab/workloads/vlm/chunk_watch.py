"""`workload.sync_each_chunk` and `workload.trace_chunks`: what happens around each chunk's forward pass."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.training.batch import Batch
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.memory import memory_now
from ddp_lab.training.wrapper import Wrapper


class ChunkWatch(Hooks):
    def __init__(self, ctx: Context, patches: Sequence[int], *, trace: bool, sync: bool) -> None:
        """`patches` has a number for each chunk."""
        self._ctx, self._patches = ctx, patches
        self._trace, self._sync = trace, sync and ctx.device.type == "cuda"
        self._step: Step | None = None  # None between steps and after the last, when the checks run the model
        self._micro_step = self._chunk = 0

    def train_begin(self, model: Wrapper) -> None:
        if self._trace or self._sync:
            # The gradient check copies the model with its hooks. Of a bound method it would copy this object too.
            vlm = model.module.get_submodule("vlm")
            vlm.register_forward_pre_hook(lambda *_: self._enter())
            vlm.register_forward_hook(lambda *_: self._exit())

    def step_begin(self, step: Step) -> None:
        self._step, self._micro_step = step, -1

    def forward_begin(self, step: Step, batch: Batch) -> None:
        self._micro_step, self._chunk, self._chunks = self._micro_step + 1, 0, batch.data

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        self._step = None

    @torch.compiler.disable
    def _enter(self) -> None:
        self._write("enter")

    @torch.compiler.disable
    def _exit(self) -> None:
        if self._sync:
            torch.cuda.synchronize(self._ctx.device)
        self._write("exit")
        self._chunk += 1

    def _write(self, event: str) -> None:
        if not self._trace or self._step is None:
            return
        rows, length = self._chunks[self._chunk]["input_ids"].shape
        row = {"time": round(time.time(), 6), "step": self._step.index, "micro_step": self._micro_step}
        size = {"rows": rows, "length": length, "patches": self._patches[self._chunk]}
        memory = memory_now(self._ctx.device, whole_device=True)
        # add_row closes the file, so the line is the kernel's before the chunk can crash this process.
        self._ctx.files.add_row("chunks", {**row, "chunk": self._chunk, "event": event, **size, **memory})
