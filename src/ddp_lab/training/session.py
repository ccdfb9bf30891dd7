"""Puts a training run together: the model under DDP, the loop, and what listens to it."""

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.errors import Unsupported
from ddp_lab.distributed.comm_hooks import POWERSGD_FIRST_STEP, CommHook, PowerSgd, make_comm_hook, sum_hook
from ddp_lab.distributed.randomness import seed_everything
from ddp_lab.training.checkpoint.resume import MarkBeginning, UnsavedScheduleCheck, find_checkpoint, resume
from ddp_lab.training.checkpoint.save import Checkpointer
from ddp_lab.training.checkpoint.state import TrainingState
from ddp_lab.training.checks.gradient import GradientCheck, is_verified
from ddp_lab.training.checks.replicas import ReplicaCheck
from ddp_lab.training.context import Context
from ddp_lab.training.feed import Feed
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.loop import Loop
from ddp_lab.training.metrics.buckets import BucketLog
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.metrics.compilations import Compilations
from ddp_lab.training.metrics.memory import MemoryGauge
from ddp_lab.training.metrics.profiling import select_profiler
from ddp_lab.training.metrics.work import Work
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.probing import ProbeHooks
from ddp_lab.training.schedule import Schedule
from ddp_lab.training.workload import TrainingWorkload


def train(workload: TrainingWorkload, ctx: Context) -> None:
    job = ctx.job
    # These four refuse what cannot run here, so they come before a model that is slow to load.
    numerics = Numerics(ctx)
    comm_hook = _select_comm_hook(ctx)
    profiler = select_profiler(ctx)
    checkpoint = find_checkpoint(ctx)

    module = numerics.place_model(workload.build_model(ctx)).train()
    if job.compile:
        workload.compile_model(ctx, module)
    model = DistributedDataParallel(module, **job.ddp_arguments)
    schedule = Schedule.of(workload.build_optimizer(ctx, module), ctx)
    seed_everything(job.seed + 1 + ctx.rank)  # from here on, each rank draws its own data and dropout
    ctx.add_metrics(parameter_count=sum(p.numel() for p in module.parameters()))

    clock = StepClock(ctx.device)
    listeners: list[Hooks] = [*ctx.hooks, *profiler, MemoryGauge(ctx.device), Compilations(ctx), ReplicaCheck(ctx)]
    divisor = ctx.world_size
    # With nothing to copy, DDP would go over its buckets only to divide them. Float16 has no range to divide first.
    if job.comm_hook is None and workload.fills_buckets() and not ctx.precision.loss_scaling:
        comm_hook, divisor = sum_hook, 1
    if job.log_buckets:
        buckets = BucketLog(ctx, clock, comm_hook)
        listeners.append(buckets)
        model.register_comm_hook(None, buckets.reduce)
    elif comm_hook is not None:
        model.register_comm_hook(None, comm_hook)
    if is_verified(ctx, module):
        listeners.append(GradientCheck(ctx, workload, numerics, divisor))
    listeners += workload.hooks(ctx)
    if job.probe_buckets:
        listeners.append(ProbeHooks(ctx.files))
    listeners.append(Work(ctx, workload.flops_per_token(module)))  # last, so that none sees it measure the device

    state = TrainingState(ctx, module, schedule, numerics.scaler, PowerSgd.behind(comm_hook))
    if job.checkpoint_every:
        listeners.insert(0, Checkpointer(ctx, state, job.checkpoint_every))
    first_step = checkpoint.manifest.step if checkpoint else 0
    if first_step == job.total_steps:  # there is nothing left to measure, or to save
        listeners = [ReplicaCheck(ctx)]
        if is_verified(ctx, module):
            ctx.add_check("gradient_matches", None, "Not run: the job resumed after its last update.")
    if checkpoint:
        listeners.append(UnsavedScheduleCheck(ctx, schedule))
    if job.max_restarts:
        listeners.append(MarkBeginning(ctx, checkpoint))

    feed = Feed(ctx, workload, numerics)
    loop = Loop(ctx, workload, model, schedule, numerics, clock, AllHooks(listeners), feed, divisor)
    loop.hooks.emit(Hooks.model_wrapped, model)
    if checkpoint:
        resume(checkpoint, state, loop)
    loop.run(first_step)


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
