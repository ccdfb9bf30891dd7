"""The `comm_hook` key: torch's gradient compression hooks, where they can run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from ddp_lab.core.errors import Unsupported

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
    return PowerSgd(group, plain_reductions).reduce if name == "powersgd" else None


def sum_hook(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's all-reduce without its pass that divides by the world size, for a loop that has divided the loss."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda reduced: reduced.value()[0])


class PowerSgd:
    """The one hook that has a state: the error that it has yet to send, and the factors that it starts from."""

    _STATE = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")

    def __init__(self, group: dist.ProcessGroup | None, plain_reductions: int) -> None:
        self._state = powerSGD_hook.PowerSGDState(
            group, matrix_approximation_rank=1, start_powerSGD_iter=plain_reductions, orthogonalization_epsilon=1e-20
        )
        self._waits = "nccl" not in dist.get_backend(group)

    @classmethod
    def behind(cls, hook: CommHook | None) -> "PowerSgd | None":
        owner = getattr(hook, "__self__", None)
        return owner if isinstance(owner, cls) else None

    def reduce(self, _state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        # A layer that no rank used has a gradient of zero, and then a factor of zero. Without the epsilon that turns
        # into NaN; with it alone the factor would stay zero, and the layer would never get a gradient again.
        if (factors := self._state.q_memory_dict.get(bucket.index())) is not None:
            factors.masked_fill_(factors == 0, 1e-12)
        future = powerSGD_hook.powerSGD_hook(self._state, bucket)
        if self._waits:
            # Its later all-reduces are issued from gloo's threads. With two buckets in flight their
            # order differs between ranks, and the job hangs or aborts.
            future.wait()
        return future

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in self._STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._STATE:
            setattr(self._state, name, state[name])
