"""The `comm_hook` key: torch's gradient compression hooks, where they can run."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from ddp_lab.errors import Unsupported

CommHook = Callable[[object, dist.GradBucket], torch.futures.Future[torch.Tensor]]
POWERSGD_FIRST_STEP = 2  # torch's minimum: DDP rebuilds its buckets after the first step


def make_comm_hook(
    name: str | None, group: dist.ProcessGroup | None, plain_reductions: int = POWERSGD_FIRST_STEP
) -> CommHook | None:
    """The hook to register with a state of None, or None for DDP's own all-reduce."""
    backend = dist.get_backend(group)
    if name == "bf16" and "nccl" not in backend:
        raise Unsupported(f"torch allows comm_hook=bf16 only on NCCL, not on {backend}. Use comm_hook=fp16.")
    if name in ("fp16", "bf16"):
        compress = default_hooks.fp16_compress_hook if name == "fp16" else default_hooks.bf16_compress_hook

        def compressed(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            return compress(group, bucket)  # type: ignore[arg-type]

        return compressed
    if name != "powersgd":
        return None
    state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=1, start_powerSGD_iter=plain_reductions)

    def low_rank(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        if "nccl" not in backend:
            # Its later all-reduces are issued from gloo's threads. With two buckets in flight their
            # order differs between ranks, and the job hangs or aborts.
            future.wait()
        return future

    return low_rank
