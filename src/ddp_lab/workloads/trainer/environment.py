"""environment: the variables, TrainingArguments and the Accelerator tell each rank the same about its place."""

import os
from typing import Any

import torch

from ddp_lab.core.phrases import name_some
from ddp_lab.core.schema import show
from ddp_lab.training.context import Context
from ddp_lab.workloads.trainer.bench import Bench, Conformance, Control, Verdict, variables

_STALE_RANK = Control("a stale RANK")
_OTHER_PORT = Control("another MASTER_PORT on rank 0", needs_peers=True)


def environment(bench: Bench, control: Control | None) -> Verdict:
    ctx = bench.ctx
    broken = {_STALE_RANK: {"RANK": str(ctx.rank + 1)}, _OTHER_PORT: {"MASTER_PORT": "1"} if ctx.rank == 0 else {}}
    with variables(broken[control] if control else {}):
        fields = _read_variables()  # first, since accelerate fills in what is missing
        fields |= _read_trainer(bench.trainer(torch.nn.Linear(1, 1), {}))
    if control is None:
        ctx.files.write_json("env", ctx.files.read_env() | fields)
    ranks = bench.gather(fields)
    # The first node may know itself by another address than the others do.
    elsewhere = [rank for rank in bench.gather(bench.leader) if rank]
    leader = ranks[elsewhere[0] if bench.leader else 0]
    expected = _expected(ctx) | {
        "env_master_addr": leader["env_master_addr"] or "an address",
        "env_master_port": ranks[0]["env_master_port"] or "a port",
    }
    if fields["args_local_rank"] == -1:  # the argument is only for the old launcher, and may be left alone
        expected["args_local_rank"] = -1
    own = [
        f"rank {ctx.rank} has {name}={show(fields[name])}, not {show(value)}"
        for name, value in expected.items()
        if fields[name] != value
    ]
    wrong = [text for texts in bench.gather(own) for text in texts]
    return Verdict(
        not wrong,
        f"{len(wrong)} of {len(expected) * ctx.world_size} fields of the variables, TrainingArguments and the "
        f"Accelerator disagree with the process group (limit 0){f': {name_some(wrong, 2)}' if wrong else ''}.",
    )


def _read_variables() -> dict[str, Any]:
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    texts = {f"env_{name.lower()}": os.environ.get(name) for name in names}
    return {name: int(text) if text and text.isdecimal() else text for name, text in texts.items()}


def _read_trainer(trainer: Any) -> dict[str, Any]:
    args, accelerator = trainer.args, trainer.accelerator
    of_args = ("local_rank", "process_index", "local_process_index", "world_size", "n_gpu")
    of_accelerator = ["process_index", "local_process_index", "num_processes", "use_distributed"]
    of_accelerator += ["is_main_process", "is_local_main_process"]
    return {
        **{f"args_{name}": getattr(args, name) for name in of_args},
        "args_parallel_mode": args.parallel_mode.name,
        "args_device": _device_name(args.device),
        **{f"accelerator_{name}": getattr(accelerator, name) for name in of_accelerator},
        "accelerator_distributed_type": accelerator.distributed_type.name,
        "accelerator_device": _device_name(accelerator.device),
        "trainer_is_world_process_zero": trainer.is_world_process_zero(),
        "trainer_is_local_process_zero": trainer.is_local_process_zero(),
        "trainer_is_fsdp_enabled": bool(trainer.is_fsdp_enabled),
        "trainer_is_deepspeed_enabled": bool(trainer.is_deepspeed_enabled),
    }


def _expected(ctx: Context) -> dict[str, Any]:
    on_gpu = ctx.device.type == "cuda"
    facts: list[tuple[object, str]] = [
        (ctx.rank, "env_rank args_process_index accelerator_process_index"),
        (ctx.local_rank, "env_local_rank args_local_rank args_local_process_index accelerator_local_process_index"),
        (ctx.world_size, "env_world_size args_world_size accelerator_num_processes"),
        (ctx.rank == 0, "accelerator_is_main_process trainer_is_world_process_zero"),
        (ctx.local_rank == 0, "accelerator_is_local_main_process trainer_is_local_process_zero"),
        (_device_name(ctx.device), "args_device accelerator_device"),
        (int(on_gpu), "args_n_gpu"),
        ("DISTRIBUTED", "args_parallel_mode"),
        ("MULTI_GPU" if on_gpu else "MULTI_CPU", "accelerator_distributed_type"),
        (ctx.world_size > 1, "accelerator_use_distributed"),
        (False, "trainer_is_fsdp_enabled trainer_is_deepspeed_enabled"),
    ]
    return {name: value for value, names in facts for name in names.split()}


def _device_name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(device)  # accelerate numbers the CPU too


ENVIRONMENT = Conformance("environment", environment, [_STALE_RANK, _OTHER_PORT])
