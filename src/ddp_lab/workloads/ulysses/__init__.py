"""workload=ulysses: checks the all-to-all of sequence-parallel attention, and times its two paths."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.schema import MAX_MIB, MAX_SIZE, setting
from ddp_lab.training.workload import Workload
from ddp_lab.workloads.ulysses.trial import Trial, trial_hooks

if TYPE_CHECKING:
    from ddp_lab.core.job import Job
    from ddp_lab.training.context import Context


@dataclass(frozen=True)
class UlyssesStudy(Workload):
    batch: int = setting(
        3, "The input of each rank is [batch, sequence, heads, head_dim].", at_least=1, at_most=MAX_SIZE
    )
    sequence: int = setting(64, "Tokens on each rank.", at_least=1, at_most=MAX_SIZE)
    heads: int = setting(8, "Attention heads, a multiple of world_size.", at_least=1, at_most=MAX_SIZE)
    head_dim: int = setting(64, "The width of a head.", at_least=1, at_most=MAX_SIZE)
    fast_path: Literal["auto", "off"] = setting("auto", "off keeps to the backend's all-to-all.")
    max_window_mib: float = setting(256, "The cap on each rank's window.", above=0, at_most=MAX_MIB)
    sizes_kib: list[int] = setting(
        [192, 1024, 4096, 16384],
        "The inputs to time, by their size on each rank; [] for none.",
        at_least=1,
        at_most=1024 * MAX_MIB,
    )

    preload = ("ddp_lab.workloads.ulysses.checks", "ddp_lab.workloads.ulysses.timing")

    def check(self, job: Job) -> None:
        if self.heads % job.world_size:
            raise InvalidInput(
                f"workload.heads={self.heads} cannot be divided among world_size={job.world_size} ranks. "
                f"Use a multiple of {job.world_size}."
            )

    def run(self, ctx: Context) -> None:
        from ddp_lab.workloads.ulysses.bench import Bench
        from ddp_lab.workloads.ulysses.checks import run_trial
        from ddp_lab.workloads.ulysses.timing import time_paths

        ctx.mark_progress()
        planned = trial = Trial(
            self.sequence, self.fast_path, "all_armed" if self.fast_path == "auto" else "stays_disabled"
        )
        for hooks in trial_hooks(ctx):
            trial = hooks.trial_planned(trial)
        bench = Bench(self, ctx)
        # A trial that was interfered with is about the checks alone.
        timed = {size: self._sequence_of(size, ctx) for size in self.sizes_kib} if trial == planned else {}
        if self.fast_path == "auto":
            self._require_room(max([trial.sequence, *timed.values()]), ctx)
            if obstacle := bench.obstacle():
                raise Unsupported(f"The fast path cannot exist here: {obstacle}. Use workload.fast_path=off.")
        run_trial(bench, trial)
        if timed:
            time_paths(bench, timed)

    @property
    def max_window_bytes(self) -> int:
        return int(self.max_window_mib * 2**20)

    def _token_bytes(self, ctx: Context) -> int:
        return self.batch * self.heads * self.head_dim * ctx.dtype.itemsize

    def _sequence_of(self, size_kib: int, ctx: Context) -> int:
        return math.ceil(size_kib * 1024 / self._token_bytes(ctx))

    def _require_room(self, sequence: int, ctx: Context) -> None:
        if (nbytes := sequence * self._token_bytes(ctx)) > self.max_window_bytes:
            raise InvalidInput(
                f"workload.max_window_mib={self.max_window_mib:g} is less than the largest input, so that would "
                f"never take the fast path. Use {math.ceil(nbytes / 2**20)} or more, or smaller inputs."
            )
