"""Puts a training run together: the model under its strategy, the loop, and what listens to it."""

from ddp_lab.core.job import locate
from ddp_lab.distributed.randomness import seed_everything
from ddp_lab.training.checkpoint.resume import MarkBeginning, UnsavedScheduleCheck, find_checkpoint, resume
from ddp_lab.training.checkpoint.save import Checkpointer, folder_to_save_in
from ddp_lab.training.checkpoint.state import TrainingState
from ddp_lab.training.checks.gradient import NAME as GRADIENT_CHECK
from ddp_lab.training.checks.gradient import GradientCheck, decide_on_check
from ddp_lab.training.checks.replicas import ReplicaCheck
from ddp_lab.training.context import Context
from ddp_lab.training.evaluation import Evaluation
from ddp_lab.training.feed import Feed
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.loop import Loop
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.metrics.compilations import Compilations
from ddp_lab.training.metrics.memory import MemoryGauge
from ddp_lab.training.metrics.profiling import select_profiler
from ddp_lab.training.metrics.work import Work
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.strategies.model_state import ModelState


def train(workload: Recipe, ctx: Context) -> None:
    job = ctx.job
    # These five refuse what cannot run here, so they come before a model that is slow to load.
    numerics = Numerics(ctx)
    strategy: Strategy = locate(job.strategy.build().implementation, "strategy")(ctx, numerics, StepClock(ctx.device))
    profiler = select_profiler(ctx)
    saves_in = folder_to_save_in(strategy)
    checkpoint = find_checkpoint(strategy)

    strategy.prepare(workload)
    seed_everything(job.seed + 1 + ctx.rank)  # from here on, each rank draws its own data and dropout
    ctx.add_metrics(parameter_count=strategy.parameter_count)

    listeners: list[Hooks] = [*ctx.hooks, *profiler, MemoryGauge(ctx.device), Compilations(ctx), ReplicaCheck(strategy)]
    verifies = strategy.was_whole and decide_on_check(ctx, GRADIENT_CHECK, strategy.weight_bytes)
    if verifies:
        listeners.append(GradientCheck(strategy, workload))
    elif not strategy.was_whole:
        ctx.add_check(GRADIENT_CHECK, None, "Not run: it needs the whole model on one rank, and none has held it.")
    listeners += [*workload.hooks(ctx), *strategy.listeners(), ModelState(strategy)]
    listeners.append(Evaluation(ctx, workload, numerics))
    listeners.append(Work(ctx, strategy.flops_per_token))  # last, so that none sees it measure the device

    state = TrainingState(strategy)
    if job.checkpoint_every:
        listeners.insert(0, Checkpointer(ctx, state, job.checkpoint_every, saves_in))
    first_step = checkpoint.manifest.step if checkpoint else 0
    if first_step == job.total_steps:  # there is nothing left to measure, or to save
        listeners = [ReplicaCheck(strategy)]
        if verifies:
            ctx.add_check(GRADIENT_CHECK, None, "Not run: the job resumed after its last update.")
    if checkpoint:
        listeners.append(UnsavedScheduleCheck(ctx, strategy.schedule))
    if job.max_restarts:
        listeners.append(MarkBeginning(ctx, checkpoint))

    loop = Loop(ctx, workload, strategy, AllHooks(listeners), Feed(ctx, workload, numerics))
    loop.hooks.emit(Hooks.model_wrapped, strategy.model)
    if checkpoint:
        resume(checkpoint, state, loop)
    loop.run(first_step)
