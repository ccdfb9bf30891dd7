"""The reducer's own files: iterations_rank{r}.csv and logging_rank{r}.json."""

import math
import statistics
from typing import Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.step import Step
from ddp_lab.distributed import torch_private
from ddp_lab.training.checks.gradient import rounding_error
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.wrapper import Wrapper
from ddp_lab.workloads.reducer import Reducer
from ddp_lab.workloads.reducer.model import Chain, slopes

_DDP_TIMES = {
    "avg_backward_compute_time_ns": "backward_compute_time",
    "avg_backward_comm_time_ns": "backward_comm_time",
    "avg_backward_overlap_time_ns": "backward_compute_comm_overlap_time",
}


class Study(Hooks):
    def __init__(self, workload: Reducer, ctx: Context) -> None:
        self._workload, self._ctx = workload, ctx
        self._samples = ctx.world_size * ctx.job.grad_accum
        self._errors: list[float] = []
        self._statistics: list[dict[str, Any]] = []

    def train_begin(self, model: Wrapper) -> None:
        self._model, self._chain = cast(DistributedDataParallel, model), cast(Chain, model.module)
        torch_private.time_every_ddp_iteration(self._model)

    def gradients_ready(self, step: Step, loss_scale: float) -> None:
        # Each gradient's least and greatest element, [count, 2]. Read later, so that a GPU is not waited for.
        gradients = [w.grad if w.grad is not None else w.new_zeros(1) for w in self._chain.weights]
        self._extremes = torch.stack([torch.stack(gradient.aminmax()) for gradient in gradients])

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        if step.measured is None:
            return
        ctx, workload, on_gpu = self._ctx, self._workload, self._ctx.device.type == "cuda"
        # Sample k of n has (k + 1) / n times the slopes, so their mean has (n + 1) / 2n times them.
        expected = slopes(workload.param_count, step.index)[:, None] * (self._samples + 1) / (2 * self._samples)
        error = (self._extremes.float().cpu() / expected - 1).abs().nan_to_num(math.inf).max().item()
        if not metrics.get("skipped"):  # an overflow under loss scaling is not applied, and is no fault
            self._errors.append(error)
        self._statistics.append(torch_private.ddp_statistics(self._model))
        host = "host_ms" if on_gpu else "ms"
        row = {
            "rank": ctx.rank,
            "config": ctx.job.name,
            "iteration": step.measured,
            "param_mib": f"{workload.param_mib:g}",
            "param_count": workload.param_count,
            "bucket_cap_mb": None if ctx.job.bucket_cap_mb is None else f"{ctx.job.bucket_cap_mb:g}",
            "sleep_cycles": self._chain.delay.cycles,
            "find_unused": bool(ctx.job.find_unused_parameters),
            "static_graph": bool(ctx.job.static_graph),
            "add_unused": workload.add_unused,
            "backward_host_us": round(metrics[f"backward_{host}"] * 1e3),
            "optimizer_host_us": round(metrics[f"optimizer_{host}"] * 1e3),
            "backward_gpu_us": round(metrics["backward_ms"] * 1e3) if on_gpu else None,
            "step_gpu_us": round(metrics["step_time_ms"] * 1e3) if on_gpu else None,
            "correct": error <= self._limit(),
        }
        ctx.files.add_row("iterations", row)

    def train_end(self, model: Wrapper) -> None:
        ctx, last = self._ctx, self._statistics[-1]
        if self._errors:
            wrong = sum(error > self._limit() for error in self._errors)
            detail = (
                f"{len(self._errors) - wrong} of {len(self._errors)} measured gradients equal the closed-form mean; "
                f"the largest error is {max(self._errors):.2g} (limit {self._limit():.2g})."
            )
            ctx.add_check("gradient_closed_form", not wrong, detail)
        else:
            ctx.add_check("gradient_closed_form", None, "Not checked: the loss scaler skipped every measured update.")
        log = {
            "rank": ctx.rank,
            "config": ctx.job.name,
            "replicas_equal": next(check.passed for check in ctx.report.checks if check.name == "replicas_equal"),
            "parameter_bytes": last["total_parameter_size_bytes"],
            "bucket_sizes": _numbers(last.get("bucket_sizes")),
            "rebuilt_bucket_sizes": _numbers(last.get("rebuilt_bucket_sizes")),
            "has_rebuilt_buckets": int(last.get("has_rebuilt_buckets", 0)),
            "unused_parameter_size": last.get("unused_parameter_size", 0),
            # DDP's own averages would include the warm-up.
            **{
                name: round(statistics.fmean(s.get(key, 0) for s in self._statistics))
                for name, key in _DDP_TIMES.items()
            },
            "prev_iteration_grad_ready_order_indices": _numbers(last.get("prev_iteration_grad_ready_order_indices")),
        }
        ctx.files.write_json("logging", log)

    def _limit(self) -> float:
        # Every element of a gradient rounds the same way here, so the errors add up and never cancel.
        return max(
            1e-3 if self._ctx.job.comm_hook == "powersgd" else 1e-5,
            2 * rounding_error(self._ctx, self._samples),
        )


def _numbers(text: str | None) -> list[int]:
    return [int(word) for word in (text or "").replace(",", " ").split()]
