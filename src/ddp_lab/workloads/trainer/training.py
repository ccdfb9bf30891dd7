"""training and resume: the two checks that run in the job's precision."""

import logging
import math
import statistics
import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ddp_lab.core.errors import Unsupported
from ddp_lab.training.context import Context
from ddp_lab.training.numerics import require_hardware
from ddp_lab.training.precision import Precision
from ddp_lab.workloads.trainer import toys
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict, greatest
from ddp_lab.workloads.trainer.toys import Trace

_ROWS = 8  # per rank and micro-step
_LEAST_STEPS = 16  # for the loss to fall, after the updates that a loss scaler skips
_LEAST_FALL = 0.1
_LEARNING_RATE = 0.02

_NO_LEARNING = Control("a learning rate of zero")
_OTHER_DTYPE = Control("another precision than was asked for")
_UNEQUAL_RATES = Control("a learning rate that differs by rank", needs_peers=True)
_NO_SKIP = Control("the data begun anew")
_NO_OPTIMIZER = Control("the optimizer's state lost")
_NO_RANDOM_STATE = Control("the random state lost")


def require_precision(bench: Bench) -> None:
    """Raises Unsupported where the device, or Trainer on it, cannot compute in the job's precision."""
    ctx = bench.ctx
    require_hardware(ctx)
    if ctx.precision.autocast and ctx.device.type == "cpu":
        model = toys.language_model(ctx.job.seed)
        if not bench.trainer(model, _precision_arguments(ctx.precision)).accelerator.native_amp:
            raise Unsupported(
                f"Trainer cannot run precision={ctx.job.precision.name} on a CPU: accelerate would train in float32 "
                "and not say so. Use a GPU, or precision=bf16_mixed."
            )


def training(bench: Bench, control: Control | None) -> Verdict:
    ctx, precision = bench.ctx, bench.ctx.precision
    if control == _OTHER_DTYPE:
        precision = Precision(autocast="bfloat16") if precision == Precision() else Precision()
    arguments = _precision_arguments(precision) | {"max_steps": _LEAST_STEPS, "per_device_train_batch_size": _ROWS}
    arguments["learning_rate"] *= 0 if control == _NO_LEARNING else 1 + ctx.rank * (control == _UNEQUAL_RATES)
    if control is None:
        arguments |= _job_arguments(ctx)
    trace, model = _Steps(ctx) if control is None else Trace(), _model(ctx, precision)
    seen = _watch_dtypes(model)
    rows = toys.counting_rows(_LEAST_STEPS * _ROWS * ctx.world_size, ctx.job.seed)
    trainer = bench.trainer(model, arguments, train_dataset=rows, callbacks=[trace])
    trainer.train()
    logging.getLogger("transformers").setLevel(logging.ERROR)

    seen["loss scaling"].add("on" if trainer.accelerator.scaler is not None else "off")
    seen["TF32"].add("on" if _rounds_to_tf32(ctx.device) else "off")
    asked = _asked_dtypes(ctx.precision)
    found = {what: "/".join(sorted(set().union(*bench.gather(seen[what])))) for what in asked}
    dtypes = [f"{what} {found[what]}" + f" (asked: {name})" * (found[what] != name) for what, name in asked.items()]
    weights = toys.flat(list(model.parameters()))
    replicas = len(set(bench.gather(weights.numpy().tobytes())))
    quarter = len(trace.losses) // 4
    first, last = (statistics.fmean(losses) for losses in (trace.losses[:quarter], trace.losses[-quarter:]))
    is_finite = all(bench.gather(all(map(math.isfinite, trace.losses)) and bool(weights.isfinite().all())))
    return Verdict(
        is_finite and last <= (1 - _LEAST_FALL) * first and found == asked and replicas == 1,
        f"In {len(trace.losses)} steps the loss is {'' if is_finite else 'not '}finite and goes from {first:.3g} to "
        f"{last:.3g} (must fall by {_LEAST_FALL:.0%}); {', '.join(dtypes)}; "
        f"the replicas {'are equal' if replicas == 1 else 'differ'}.",
    )


def resume(bench: Bench, control: Control | None) -> Verdict:
    ctx, seed = bench.ctx, bench.ctx.job.seed
    # The checkpoint falls inside the second of three shuffled epochs, of a model with dropout and a schedule.
    steps, saved_at, folder = 12, 6, bench.scratch / f"resume {control and control.name}"
    rows = toys.counting_rows(4 * _ROWS * ctx.world_size, seed)
    arguments = _precision_arguments(ctx.precision) | {"max_steps": steps, "per_device_train_batch_size": _ROWS}
    arguments |= {"lr_scheduler_type": "linear", "output_dir": str(folder), "save_on_each_node": True}

    def train(checkpoint: str | None, **more: Any) -> tuple[list[float], Tensor]:
        # A resumed model starts from other weights, so that it has only the checkpoint to go by.
        trace, model = Trace(), _model(ctx, ctx.precision, dropout=0.1, seed=seed + bool(checkpoint))
        bench.trainer(model, arguments | more, train_dataset=rows, callbacks=[trace]).train(checkpoint)
        return trace.losses, toys.flat(list(model.parameters()))

    losses, weights = train(None, save_strategy="steps", save_steps=saved_at)
    checkpoint = folder / f"checkpoint-{saved_at}"
    ctx.wait_for_all()
    if control in (_NO_OPTIMIZER, _NO_RANDOM_STATE) and ctx.local_rank == 0:
        for file in checkpoint.glob("optimizer*" if control == _NO_OPTIMIZER else "rng_state*"):
            file.unlink()
    ctx.wait_for_all()
    resumed_losses, resumed_weights = train(str(checkpoint), ignore_data_skip=control == _NO_SKIP)

    loss = bench.worst(greatest([abs(a - b) for a, b in zip(losses[saved_at:], resumed_losses, strict=True)]))
    weight = bench.worst(float((weights - resumed_weights).abs().max()))
    return Verdict(
        loss == weight == 0,
        f"Resumed at step {saved_at} of {steps}, the losses differ from those straight through by {loss:.2g} and the "
        f"final weights by {weight:.2g} (limit 0).",
    )


def _model(ctx: Context, precision: Precision, dropout: float = 0.0, seed: int | None = None) -> Any:
    model = toys.language_model(ctx.job.seed if seed is None else seed, dropout)
    return model.to(getattr(torch, precision.parameters))


def _precision_arguments(precision: Precision) -> dict[str, Any]:
    return {
        "bf16": precision.autocast == "bfloat16",
        "fp16": precision.autocast == "float16",
        **({"tf32": True} if precision.tf32 else {}),
        "learning_rate": _LEARNING_RATE,
        "adam_epsilon": 1e-2 if precision.parameters == "float16" else 1e-8,  # see training/optimizers.py
    }


def _job_arguments(ctx: Context) -> dict[str, Any]:
    """The top-level keys that Trainer has an argument for."""
    job = ctx.job
    if job.total_steps < _LEAST_STEPS:
        ctx.add_note(f"The training check runs {_LEAST_STEPS} steps and not {job.total_steps}, so the loss can fall.")
    return {
        "max_steps": max(job.total_steps, _LEAST_STEPS),
        "gradient_accumulation_steps": job.grad_accum,
        "max_grad_norm": job.max_grad_norm or 0.0,
        "ddp_bucket_cap_mb": job.bucket_cap_mb,
        "ddp_find_unused_parameters": job.find_unused_parameters,
        "ddp_static_graph": job.static_graph,
        "log_level": job.log_level,
        "log_level_replica": job.log_level_replica,
    }


def _asked_dtypes(precision: Precision) -> dict[str, str]:
    return {
        "weights": precision.parameters,
        "products": precision.autocast or precision.parameters,
        "gradients": precision.parameters,
        "loss scaling": "on" if precision.loss_scaling else "off",
        "TF32": "on" if precision.tf32 else "off",
    }


def _watch_dtypes(model: torch.nn.Module) -> dict[str, set[str]]:
    """Is filled as the model trains, with what its linear layers really compute in."""
    seen: dict[str, set[str]] = defaultdict(set)

    def note(what: str, tensor: Any) -> None:
        seen[what].add(str(tensor.dtype).removeprefix("torch."))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, _inputs: note("weights", layer.weight))
            layer.register_forward_hook(lambda _layer, _inputs, output: note("products", output))
            layer.weight.register_post_accumulate_grad_hook(lambda weight: note("gradients", weight.grad))
    return seen


def _rounds_to_tf32(device: torch.device) -> bool:
    fine = torch.full((256, 256), 1 + 2**-15, device=device)  # float32 holds this, and TF32's ten bits do not
    return not torch.equal(fine @ torch.eye(256, device=device), fine)


class _Steps(Trace):
    """Also writes the run's metrics."""

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        self._ctx, self._began = ctx, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Keeps no gradient: this training may be long."""

    def on_log(self, *arguments: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:
            return
        job, step = self._ctx.job, len(self.losses)
        super().on_log(*arguments, logs=logs)
        line = {
            "step": step,
            "warmup": step < job.warmup_steps,
            "step_time_ms": 1e3 * (time.perf_counter() - self._began),
        }
        self._ctx.files.add_step(line | {"loss": logs["loss"], "samples": _ROWS * job.grad_accum})
        self._began = time.perf_counter()


TRAINING = Conformance("training", training, [_NO_LEARNING, _OTHER_DTYPE, _UNEQUAL_RATES])
RESUME = Conformance("resume", resume, [_NO_SKIP, _NO_OPTIMIZER, _NO_RANDOM_STATE])
