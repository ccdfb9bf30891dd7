"""DeepSpeed's config: what follows from the job, over what the user's own file says."""

import json
from pathlib import Path
from typing import Any

from ddp_lab.core.errors import InvalidInput, NotFound
from ddp_lab.core.job import Job
from ddp_lab.core.schema import show

Config = dict[str, Any]
# The workload makes the batches, the optimizer and the schedule. DeepSpeed's other ways to keep a checkpoint would
# get past the lab's checksums, and could run pickled code.
IGNORED_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer", "scheduler", "checkpoint")


def compute_dtype(job: Job) -> str:
    precision = job.precision.build()
    return precision.autocast or precision.parameters


def engine_config(own: Config, stage: int, job: Job) -> Config:
    """`own` is what `own_settings` gave."""
    scales = job.precision.build().loss_scaling
    # As torch's scaler does, it starts at 2**16 and halves at each overflow.
    scaling = {"loss_scale": 0 if scales else 1, "initial_scale_power": 16, "hysteresis": 1}
    config = {key: value for key, value in own.items() if key not in IGNORED_KEYS}
    return {"zero_force_ds_cpu_optimizer": False, **config} | {
        "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own log of the throughput reads it
        "gradient_accumulation_steps": job.grad_accum,
        "managed_gradient_accumulation": True,  # else each micro-batch would end in an update
        "gradient_clipping": job.max_grad_norm or 0.0,
        "zero_optimization": config.get("zero_optimization", {}) | {"stage": stage},
        "bf16": config.get("bf16", {}) | {"enabled": compute_dtype(job) == "bfloat16"},
        "fp16": config.get("fp16", {}) | scaling | {"enabled": compute_dtype(job) == "float16"},
    }


def own_settings(path: str, stage: int, job: Job) -> Config:
    """The user's file without its "auto" values. Raises InvalidInput where it contradicts the job."""
    name = f"strategy.config={path}"
    try:
        config = _without_auto(json.loads(Path(path).expanduser().read_bytes()))
    except OSError as error:
        raise NotFound(f"{name} cannot be read ({error.strerror}). Give a DeepSpeed config's JSON file.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} is no JSON ({error}). Give a DeepSpeed config's JSON file.") from None
    sections = ("zero_optimization", "bf16", "fp16")
    if not isinstance(config, dict) or not all(isinstance(config.get(key, {}), dict) for key in sections):
        raise InvalidInput(f"{name} is no DeepSpeed config. It must be an object, and so must {', '.join(sections)}.")
    if splitting := [key for key in ("tensor_parallel", "sequence_parallel_size") if config.get(key) not in (None, 1)]:
        raise InvalidInput(
            f"{name} has {splitting[0]}, but in the lab's loop each rank has its own batches. Remove it."
        )
    offloads = (config.get("zero_optimization", {}).get(key) for key in ("offload_optimizer", "offload_param"))
    if job.checkpoint_every and any(isinstance(each, dict) and each.get("device") == "nvme" for each in offloads):
        raise InvalidInput(f"{name} offloads to NVMe, which checkpoint_every cannot save. Offload to the cpu instead.")

    ours = engine_config({}, stage, job)
    for section, key, ours_is_from in (
        ("zero_optimization", "stage", f"strategy.stage={stage}"),
        ("bf16", "enabled", f"precision={job.precision.name}"),
        ("fp16", "enabled", f"precision={job.precision.name}"),
        ("", "gradient_accumulation_steps", f"grad_accum={job.grad_accum}"),
        ("", "gradient_clipping", f"max_grad_norm={show(job.max_grad_norm)}"),
    ):
        value = ours.get(section, ours)[key]
        if (theirs := (config.get(section, {}) if section else config).get(key, value)) != value:
            raise InvalidInput(
                f"{name} sets {f'{section}.{key}'.lstrip('.')} to {json.dumps(theirs)}, but this job has "
                f'{ours_is_from}. Make the two agree, or write "auto" in the file.'
            )
    return config


def _without_auto(node: Any) -> Any:
    """transformers' Trainer fills those in. Here the job does, or else DeepSpeed's default applies."""
    if not isinstance(node, dict):
        return node
    return {key: _without_auto(value) for key, value in node.items() if value != "auto"}
