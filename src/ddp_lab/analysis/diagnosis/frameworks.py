"""What findings say of each framework for parallel training. The rules themselves know none of them."""

from dataclasses import dataclass, replace

_SAME_MODEL = "Build the same model on every rank, with the same parameters trainable."
_SAME_MODULES = (
    "A sharded module's forward pass is a collective, so every rank must call the same modules in the same order, "
    "if need be with an empty or a stand-in input."
)


@dataclass(frozen=True)
class Framework:
    """Its name, and the advice for each fault that has another cure under each framework."""

    name: str
    uneven_batches: str
    lone_call: str  # some ranks were in one of its collectives, and the others in one of the script's
    lone_backward: str  # the same, where its collective was a reduction of gradients
    unequal_start: str
    unequal_gradients: str = _SAME_MODEL  # the ranks' reductions of them differ in size
    unequal_sizes: str = _SAME_MODEL  # of its other collectives
    skipped_module: str = _SAME_MODULES
    drift: str = (
        "Look for what changes weights, gradients or optimizer state on some ranks only, such as loading a checkpoint."
    )
    not_wrapped: str = "Put them in a module that DDP wraps, or all-reduce their gradients yourself."
    # None where its adapter does not follow each gradient to its reduction.
    left_out: str | None = None  # some parameters' gradients are never reduced
    bypassed: str | None = None  # an update's gradients were not reduced


_DDP = Framework(
    "DDP",
    uneven_batches="Give every rank the same number of batches, stop on all of them together, or use model.join().",
    lone_call="DDP's forward pass broadcasts buffers, so all ranks must call it. To evaluate on one rank, call "
    "model.module instead.",
    lone_backward="If only some ranks reach that line, as under `if rank == 0`, let all call it. Else they ran "
    "different numbers of backward passes: give each as many batches, skip on all together, or use model.join().",
    unequal_start="Broadcast rank 0's weights before training, as DDP does.",
    left_out="Wrap the model in DDP after its last parameter was added or unfrozen, or wrap it again.",
    bypassed="Call the DDP wrapper, not its .module, and run an update's last forward and backward outside no_sync.",
)
_FSDP = Framework(
    "FSDP",
    uneven_batches="Give every rank the same number of batches, or stop on all of them together.",
    lone_call="A sharded model needs all its ranks for every pass and every state_dict, also to evaluate or to save. "
    "Look for a branch that only some ranks take, as under `if rank == 0`.",
    lone_backward="If only some ranks reach that line, as under `if rank == 0`, let all call it. Else they ran "
    "different numbers of backward passes: give each as many batches, or skip on all together.",
    unequal_start="FSDP broadcasts no weights. Build the model from one seed on all ranks and seed by rank "
    "only afterwards, or load it from a checkpoint.",
    unequal_gradients="Some parameters got a gradient on only some ranks. Let every batch pass through them, if need "
    "be with a stand-in input whose output is multiplied by 0, or freeze them.",
    skipped_module=f"{_SAME_MODULES} Or shard only a parent that all ranks run.",
    not_wrapped="Shard the whole model too, after its layers, or all-reduce these gradients yourself.",
)
_DEEPSPEED = replace(
    _FSDP,
    name="DeepSpeed",
    lone_call="All ranks must call the engine's backward, step and save_checkpoint, and under ZeRO-3 every forward "
    "pass too. Look for a branch that only some ranks take, as under `if rank == 0`.",
    skipped_module=f"{_SAME_MODULES} Or let ZeRO-3 gather their parent whole, with set_z3_leaf_modules.",
    not_wrapped="Put them in the module that deepspeed.initialize gets, or all-reduce their gradients yourself.",
)
_DTENSOR = replace(
    _FSDP,
    name="DTensor",
    unequal_start="Tensor parallelism broadcasts only what it splits. Build the model from one seed on all ranks.",
    unequal_sizes="Give all ranks of a tensor-parallel group the same batch.",
    skipped_module=_SAME_MODULES,
    drift="Tensor parallelism leaves these whole on each rank, and never reduces their gradients. Give all ranks of "
    "its group the same batches, initial weights and dropout seed. Under sequence parallelism, apply "
    "SequenceParallel to these modules.",
)
_FRAMEWORKS = {"ddp": _DDP, "fsdp": _FSDP, "deepspeed": _DEEPSPEED, "dtensor": _DTENSOR}

NOT_FOLLOWED = "followed only under DDP"
HANGS_AT_EXIT = "Delete the DDP wrapper before destroy_process_group(), and end the script's threads and workers."


def framework(name: str = "") -> Framework:
    """By its name in the journal. A script that uses none gets the advice for plain data parallelism."""
    return _FRAMEWORKS.get(name, _DDP)
