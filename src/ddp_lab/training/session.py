"""Puts a training run together: the model under DDP, the loop, and what listens to it."""

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.context import Context
from ddp_lab.hooks import AllHooks, Hooks
from ddp_lab.training.buckets import BucketLog
from ddp_lab.training.clock import StepClock
from ddp_lab.training.comm_hooks import select_comm_hook
from ddp_lab.training.loop import Loop
from ddp_lab.training.memory import MemoryGauge
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.profiling import select_profiler
from ddp_lab.training.replicas import ReplicaCheck
from ddp_lab.training.verify import GradientCheck
from ddp_lab.workload import TrainingWorkload

_VERIFIED_BY_DEFAULT_BYTES = 256 * 2**20


def train(workload: TrainingWorkload, ctx: Context) -> None:
    job = ctx.job
    # These three refuse what cannot run here, so they come before a model that is slow to load.
    numerics = Numerics(ctx)
    comm_hook = select_comm_hook(ctx)
    profiler = select_profiler(ctx)

    module = numerics.place_model(workload.build_model(ctx)).train()
    if job.compile:
        module.compile()
    model = DistributedDataParallel(module, **job.ddp_arguments)
    optimizer = workload.build_optimizer(ctx, module)
    torch.manual_seed(job.seed + 1 + ctx.rank)  # from here on, each rank draws its own dropout
    ctx.add_metrics(parameter_count=sum(p.numel() for p in module.parameters()))

    clock = StepClock(ctx.device)
    listeners: list[Hooks] = [*ctx.hooks, *profiler, MemoryGauge(ctx.device), ReplicaCheck(ctx)]
    if job.log_buckets:
        buckets = BucketLog(ctx, clock, comm_hook)
        listeners.append(buckets)
        model.register_comm_hook(None, buckets.reduce)
    elif comm_hook is not None:
        model.register_comm_hook(None, comm_hook)
    is_small = sum(p.nbytes for p in module.parameters()) <= _VERIFIED_BY_DEFAULT_BYTES
    if is_small if job.verify is None else job.verify:
        listeners.append(GradientCheck(ctx, workload, numerics))
    listeners += workload.hooks(ctx)

    Loop(ctx, workload, model, optimizer, numerics, clock, AllHooks(listeners)).run()
