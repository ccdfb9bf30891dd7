"""Errors whose cure is well known."""

import re

_NON_REENTRANT = (
    "Pass use_reentrant=False to checkpoint(), or gradient_checkpointing_kwargs={'use_reentrant': False} to a Trainer."
)
_CURES = {
    r"marked (as )?ready twice|mark a variable ready only once": (
        f"{_NON_REENTRANT} Without checkpointing, use each parameter only inside the wrapper's forward pass."
    ),
    r"Expected to have finished reduction in the prior iteration": (
        "Some parameters got no gradient. Use find_unused_parameters=True, or freeze them before wrapping the model."
    ),
    r"element 0 of tensors does not require grad": (
        f"The loss depends on no trainable parameter. With frozen embeddings, as under LoRA: {_NON_REENTRANT}"
    ),
    r"Recomputed values for the following tensors have different metadata": (
        "A checkpointed block ran differently the second time. Turn its cache off (use_cache=False), and let no "
        "random or changed state choose its path. Under ZeRO-3, try use_reentrant=True."
    ),
    r"DDP expects same model across all ranks|appears not to match sizes of the same param": (
        "Build the same model on every rank, with the same parameters trainable, before wrapping it."
    ),
    r"got mixed torch\.Tensor and DTensor|'weight' must be 2-D|invalid gradient at index \d+ - got \[0\]"
    r"|Cannot reduce scatter gradients whose size is not same": (
        "A sharded parameter was used outside the forward pass that gathers it. Call the model and not its .forward "
        "or a part of it; for another method, use register_fsdp_forward_method or deepspeed.zero.GatheredParameters."
    ),
    r"FSDP expects uniform original parameter dtype|Must flatten tensors with uniform dtype": (
        "Cast the model to one dtype before sharding it. LoRA's weights are often float32 in a bfloat16 model."
    ),
    r"no_sync context manager is incompatible with gradient partitioning": (
        "ZeRO-2 and ZeRO-3 reduce every micro-batch. Drop no_sync, and set gradient_accumulation_steps in the config."
    ),
    r"Attempting to unscale FP16 gradients": (
        "Keep the trained weights in float32 and let autocast lower the precision, or use bf16 without a GradScaler."
    ),
    r"Current loss scale already at minimum": "The gradients always overflow. Use bf16, or a lower learning rate.",
    r"Duplicate GPU detected|invalid device ordinal": (
        "Give each rank a GPU of its own: call torch.cuda.set_device(LOCAL_RANK), and start no more ranks than GPUs."
    ),
    r"No backend type associated with device type cpu": (
        'NCCL takes only GPU tensors. Move the tensor there, or use the backend "cpu:gloo,cuda:nccl".'
    ),
    r"Default process group has not been initialized": "Call init_process_group before that line, on every rank.",
    r"Cannot re-initialize CUDA in forked subprocess": (
        "Keep CUDA out of data-loader workers, or start those processes with the method spawn."
    ),
    r"DataLoader worker.*Bus error|insufficient shared memory": (
        "/dev/shm is full. Enlarge it (docker run --shm-size), or use fewer loader workers."
    ),
    r"device-side assert triggered": (
        "Most often an index or a label is out of range. Run with CUDA_LAUNCH_BLOCKING=1 to get the true line."
    ),
}


def cure(error: str) -> str | None:
    return next((advice for pattern, advice in _CURES.items() if re.search(pattern, error)), None)
