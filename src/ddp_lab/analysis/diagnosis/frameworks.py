"""What findings say of each framework for parallel training. The rules themselves know none of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    """Its name, and the advice for each fault that has another cure under each framework."""

    name: str
    uneven_batches: str
    lone_call: str  # some ranks were in one of its collectives, and the others in one of the script's
    lone_backward: str  # the same, where its collective was a reduction of gradients
    unequal_start: str
    drift: str = (
        "Look for what changes weights, gradients or optimizer state on some ranks only, such as loading a checkpoint."
    )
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
_FRAMEWORKS = {"ddp": _DDP}

NOT_WRAPPED = "Put them in a module that DDP wraps, or all-reduce their gradients yourself."
HANGS_AT_EXIT = "Delete the DDP wrapper before destroy_process_group(), and end the script's threads and workers."


def framework(name: str = "") -> Framework:
    """By its name in the journal. A script that uses none gets the advice for plain data parallelism."""
    return _FRAMEWORKS.get(name, _DDP)
