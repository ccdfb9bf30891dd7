"""Adds the operations that a step needs where its batches do not give them, and the device's best rate at the end."""

from contextlib import suppress
from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.distributed.matmul_rate import matmul_tflops
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks

_MEASURING_SHARE, _LONGEST_S = 0.02, 0.3  # of the steps' time, so that a small job hardly notices


class Work(Hooks):
    def __init__(self, ctx: Context, flops_per_token: float | None) -> None:
        self._ctx, self._flops_per_token = ctx, flops_per_token
        self._trained_s = 0.0

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        ctx = self._ctx
        if self._flops_per_token and "tokens" in metrics and "flops" not in metrics:
            metrics["flops"] = round(self._flops_per_token * (metrics["tokens"] - metrics.get("shared_tokens", 0)))
        # Any earlier, and the matrices would show in the job's memory.
        if "flops" in metrics and step.index + 1 == ctx.job.total_steps:
            dtype = getattr(torch, ctx.precision.autocast or ctx.precision.parameters)
            with suppress(torch.OutOfMemoryError):
                rate = matmul_tflops(ctx.device, dtype, min(_LONGEST_S, _MEASURING_SHARE * self._trained_s))
                metrics["matmul_tflops_per_s"] = float(f"{rate:.4g}")

    def step_written(self, step: Step, line: dict[str, Any]) -> None:
        self._trained_s += line["step_time_ms"] / 1e3
