"""What the checks and the timing share: the job's inputs, and its operation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
import torch.distributed as dist

from ddp_lab.distributed.ulysses.all_to_all import Ulysses
from ddp_lab.training.context import Context

if TYPE_CHECKING:
    from ddp_lab.workloads.ulysses import UlyssesStudy

_TORCHS_TIMEOUT_S = 1800.0


class Bench:
    def __init__(self, study: UlyssesStudy, ctx: Context) -> None:
        assert dist.group.WORLD is not None
        self.study, self.ctx, self.group = study, ctx, dist.group.WORLD
        self.timeout_s = ctx.job.timeout_s or _TORCHS_TIMEOUT_S
        self._generator = torch.Generator().manual_seed(ctx.job.seed + ctx.rank)

    def new_input(self, sequence: int) -> torch.Tensor:
        """Other values each time, so that nothing left in a window can pass for a result."""
        shape = (self.study.batch, sequence, self.study.heads, self.study.head_dim)
        return torch.randn(shape, generator=self._generator).to(self.ctx.device, self.ctx.dtype)

    def new_ulysses(self, fast_path: Literal["auto", "off"]) -> Ulysses:
        return Ulysses(fast_path=fast_path, max_window_bytes=self.study.max_window_bytes, timeout_s=self.timeout_s)

    def obstacle(self) -> str | None:
        """Why the fast path fails here with nothing injected. Without asking, any fault would seem survived."""
        nodes = self.ctx.world_size // self.ctx.local_world_size
        if nodes > 1:
            return f"the ranks are on {nodes} hosts"
        with self.new_ulysses("auto") as ulysses:
            ulysses.scatter_heads(self.new_input(1))
            return ulysses.fallback_reason
