"""workload=collectives: what each collective achieves over a range of sizes, and which link or host is slow."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.schema import MAX_RANKS, setting, show
from ddp_lab.training.workload import Workload
from ddp_lab.workloads.collectives import transport
from ddp_lab.workloads.collectives.sizes import MAX_BYTES, parse_size, size_range

if TYPE_CHECKING:
    from ddp_lab.core.job import Job
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.training.context import Context

Op = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
Dtype = Literal["float32", "bfloat16", "float16", "float64", "int8", "uint8", "int32", "int64"]
_LARGEST = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class Collectives(Workload):
    mode: Literal["sizes", "pairwise", "acceptance"] = setting(
        "sizes", "sizes times `op`; pairwise times each link; acceptance does both, and judges each host by `expect`."
    )
    op: Op | Literal["all"] | list[Op] = setting(
        "all_reduce", "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or send_recv; a list, or all."
    )
    dtype: Dtype | list[Dtype] | None = setting(None, "Such as bfloat16, or a list; null for the precision's.")
    min_bytes: int | str = setting(
        "1K", "The first size. K, M and G are powers of 1024.", at_least=1, at_most=MAX_BYTES
    )
    max_bytes: int | str | None = setting(
        None, "The last size, and each link's; null is 16M, or 256M on a GPU.", at_least=1, at_most=MAX_BYTES
    )
    step_factor: int = setting(4, "From one size to the next.", at_least=2, at_most=2**20)
    redop: Literal["sum", "prod", "min", "max"] = setting("sum", "Of all_reduce and reduce_scatter.")
    root: int = setting(0, "Of broadcast.", at_least=0, at_most=MAX_RANKS)

    preload = ("ddp_lab.workloads.collectives.sweep", "ddp_lab.workloads.collectives.acceptance")

    def check(self, job: Job) -> None:
        self.sizes("cpu")
        for key in ("op", "dtype"):
            if getattr(self, key) == []:
                raise InvalidInput(f"workload.{key}=[] leaves nothing to measure. Name one or more.")
        if self.root >= job.world_size:
            raise InvalidInput(f"workload.root={self.root} does not exist. Use a rank below {job.world_size}.")
        if job.world_size == 1 and (self.mode == "pairwise" or self.ops == ["send_recv"]):
            choice = "mode=pairwise" if self.mode == "pairwise" else "op=send_recv"
            raise InvalidInput(f"workload.{choice} needs a pair of ranks, but world_size=1. Use 2 or more.")

    def before_joining(self, files: RankFiles) -> None:
        if self.mode != "sizes":
            transport.ask_nccl_to_log(os.environ, files.path("nccl", "txt"))

    def run(self, ctx: Context) -> None:
        from ddp_lab.workloads.collectives.acceptance import examine_fleet
        from ddp_lab.workloads.collectives.sweep import sweep_sizes

        ctx.mark_progress()
        if self.mode != "pairwise":
            sweep_sizes(self, ctx)
        if self.mode != "sizes":
            examine_fleet(ctx, self.sizes(ctx.device.type)[-1], with_devices=self.mode == "acceptance")

    @property
    def ops(self) -> list[str]:
        chosen = get_args(Op) if self.op == "all" else [self.op] if isinstance(self.op, str) else self.op
        return list(dict.fromkeys(chosen))

    def sizes(self, device_type: str) -> list[int]:
        first = parse_size(self.min_bytes, "workload.min_bytes")
        if self.max_bytes is None:
            return size_range(first, max(first, _LARGEST[device_type]), self.step_factor)
        if (last := parse_size(self.max_bytes, "workload.max_bytes")) < first:
            raise InvalidInput(
                f"workload.max_bytes={show(self.max_bytes)} is less than workload.min_bytes={show(self.min_bytes)}. "
                "Raise the one or lower the other."
            )
        return size_range(first, last, self.step_factor)
