"""DistributedDataParallel: every rank holds the whole model, and the gradients are all-reduced in buckets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.step import Step
from ddp_lab.distributed.comm_hooks import POWERSGD_FIRST_STEP, CommHook, PowerSgd, make_comm_hook, sum_hook
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.strategies.bucket_log import BucketLog
from ddp_lab.training.strategies.bucket_probe import ProbeHooks
from ddp_lab.training.wrapper import Wrapper

_SHAPE_THE_BUCKETS = ("bucket_cap_mb", "find_unused_parameters", "static_graph")


@runtime_checkable
class FillsBuckets(Protocol):
    def fills_buckets(self) -> bool:
        """Whether the workload's only backward pass of an update writes its gradients straight into the buckets."""


class DdpStrategy(Strategy):
    shaping_keys = ("no_sync", "comm_hook", *_SHAPE_THE_BUCKETS)
    # DDP settles its buckets after one update, or two under static_graph. They decide the order of the additions.
    rehearsed_updates = 2

    def __init__(self, ctx: Context, numerics: Numerics, clock: StepClock) -> None:
        super().__init__(ctx, numerics, clock)
        self._comm_hook = _select_comm_hook(ctx)
        self._power_sgd = PowerSgd.behind(self._comm_hook)
        self._listeners: list[Hooks] = []

    def prepare(self, recipe: Recipe) -> None:
        ctx, job = self.ctx, self.ctx.job
        module = self.numerics.place_model(recipe.build_model(ctx)).train()
        self._blocks(recipe, module)
        if job.compile:
            recipe.compile_model(ctx, module)
        self._ddp = DistributedDataParallel(module, **job.ddp_arguments)
        self.model = cast(Wrapper, self._ddp)
        self._adopt(recipe, module)
        self._measure(recipe, module)

        comm_hook, fills_buckets = self._comm_hook, isinstance(recipe, FillsBuckets) and recipe.fills_buckets()
        # With nothing to copy, DDP would go over its buckets only to divide them. Float16 has no range to divide first.
        if job.comm_hook is None and fills_buckets and not ctx.precision.loss_scaling:
            comm_hook, self.divisor = sum_hook, 1
        if job.log_buckets:
            log = BucketLog(ctx, self.clock, comm_hook)
            self._listeners.append(log)
            self._ddp.register_comm_hook(None, log.reduce)
        elif comm_hook is not None:
            self._ddp.register_comm_hook(None, comm_hook)
        if job.probe_buckets:
            self._listeners.append(ProbeHooks(ctx.files, self._ddp))

    @property
    def replicas(self) -> list[int]:
        return list(range(self.ctx.world_size))

    def listeners(self) -> Sequence[Hooks]:
        return self._listeners

    def micro_batch(self, step: Step, number: int) -> AbstractContextManager[object]:
        job = self.ctx.job
        # Under static_graph, torch fails an internal assertion if the very first backward does not reduce.
        learning_graph = bool(job.static_graph) and step.index == 0
        return nullcontext() if number == job.grad_accum or not job.no_sync or learning_graph else self._ddp.no_sync()

    def gradient_tensors(self) -> Iterator[Any]:
        yield from super().gradient_tensors()
        if not self._ddp.gradient_as_bucket_view:  # its buckets hold a second copy, which Python cannot reach
            yield [torch.empty_like(p, device="meta") for p in self._parameters if p.requires_grad]

    def rank_state(self) -> dict[str, Any]:
        return {"powersgd": self._power_sgd and map_tensors(torch.Tensor.cpu, self._power_sgd.state_dict())}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:
        if self._power_sgd and state.get("powersgd"):
            self._power_sgd.load_state_dict(map_tensors(lambda tensor: tensor.to(self.ctx.device), state["powersgd"]))

    def keys_to_keep(self, saved_config: Mapping[str, Any]) -> dict[str, str]:
        if self.ctx.job.comm_hook == saved_config.get("comm_hook") == "powersgd":
            return dict.fromkeys((*_SHAPE_THE_BUCKETS, "world_size"), "it holds PowerSGD's error for each bucket")
        return super().keys_to_keep(saved_config)


def _select_comm_hook(ctx: Context) -> CommHook | None:
    job = ctx.job
    if job.comm_hook == "powersgd" and (ctx.precision.loss_scaling or ctx.dtype == torch.float16):
        raise Unsupported(
            f"comm_hook=powersgd cannot run with precision={job.precision.name}: one overflow would stay in "
            "its error feedback for good. Use precision=fp32 or bf16_mixed."
        )
    reductions = 1 if job.no_sync else job.grad_accum
    # Under static_graph, every micro-batch of the first step reduces.
    first_step = job.grad_accum if job.static_graph else reductions
    return make_comm_hook(job.comm_hook, None, plain_reductions=first_step + (POWERSGD_FIRST_STEP - 1) * reductions)
