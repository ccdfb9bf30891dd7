"""workload=reducer: how DDP's Reducer buckets gradients and overlaps their reduction with backward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.schema import MAX_LEARNING_RATE, MAX_MIB, MAX_SECONDS, setting
from ddp_lab.training.batch import Batch
from ddp_lab.training.strategies.options import is_sharded
from ddp_lab.training.workload import TrainingWorkload

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job
    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks


@dataclass(frozen=True)
class Reducer(TrainingWorkload):
    param_count: int = setting(32, "Parameter tensors.", at_least=1, at_most=10**5)
    param_mib: float = setting(4, "The size of each in MiB, in any precision.", above=0, at_most=MAX_MIB)
    backward_delay_ms: float = setting(
        0, "How long each one's backward takes; on a GPU, on the device.", at_least=0, at_most=1000 * MAX_SECONDS
    )
    sleep_cycles: int = setting(0, "The same delay in raw GPU clock cycles.", at_least=0, at_most=2**62)
    add_unused: bool = setting(False, "Add a parameter outside the graph.")
    learning_rate: float = setting(0.01, "For SGD.", above=0, at_most=MAX_LEARNING_RATE)

    preload = ("ddp_lab.workloads.reducer.model", "ddp_lab.workloads.reducer.study")

    def check(self, job: Job) -> None:
        if self.sleep_cycles and (self.backward_delay_ms or job.device == "cpu"):
            clash = "workload.backward_delay_ms is set too" if self.backward_delay_ms else "device=cpu"
            raise InvalidInput(
                f"workload.sleep_cycles={self.sleep_cycles} is a delay on a GPU, but {clash}. "
                "Use workload.backward_delay_ms alone."
            )

    def build_model(self, ctx: Context) -> torch.nn.Module:
        from ddp_lab.workloads.reducer.model import Chain, Delay

        if self.sleep_cycles and ctx.device.type != "cuda":
            raise Unsupported(f"workload.sleep_cycles={self.sleep_cycles} needs a GPU. Use workload.backward_delay_ms.")
        elements = max(1, round(self.param_mib * 2**20 / ctx.dtype.itemsize))
        delay = Delay.on(ctx.device, self.backward_delay_ms, self.sleep_cycles)
        return Chain(self.param_count, elements, delay, self.add_unused, ctx.device, ctx.dtype)

    def build_optimizer(self, ctx: Context, model: torch.nn.Module) -> torch.optim.Optimizer:
        import torch

        return torch.optim.SGD(model.parameters(), lr=self.learning_rate)

    def batches(self, ctx: Context) -> Iterable[Batch]:
        from ddp_lab.workloads.reducer.model import slopes

        samples = ctx.world_size * ctx.job.grad_accum
        for step in range(ctx.job.total_steps):
            for sample in range(ctx.rank, samples, ctx.world_size):
                yield Batch(slopes(self.param_count, step) * ((sample + 1) / samples), samples=1)

    def loss(self, model: torch.nn.Module, data: Any) -> torch.Tensor:
        return model(data)

    def hooks(self, ctx: Context) -> Sequence[Hooks]:
        from ddp_lab.workloads.reducer.study import Study

        if is_sharded(ctx.job):
            ctx.add_check("gradient_closed_form", None, "Not run: it is part of the study of DDP's Reducer.")
            return []
        return [Study(self, ctx)]
