"""`resume_from` and restarts: finds the checkpoint, and brings a fresh training to where that was taken."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted, name_some, ranks_phrase
from ddp_lab.core.runs.attempts import Beginning, write_beginning
from ddp_lab.core.runs.checkpoints import Checkpoint, named_checkpoint, newest_intact
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.schema import show
from ddp_lab.core.step import Step
from ddp_lab.training.checkpoint.save import command_line_keys, require_on_all_ranks
from ddp_lab.training.checkpoint.state import State, TrainingState, fingerprint
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.loop import Loop
from ddp_lab.training.schedule import HAND_IT_OVER, Schedule, rates_of
from ddp_lab.training.strategies.base import Strategy

T = TypeVar("T")
_MUST_MATCH = {
    "workload": "it holds that workload's model",
    "grad_accum": "the place in the data is counted in micro-batches",
    "precision": "its weights and loss scale are in that precision",
}
_SHAPE_THE_LOSSES = (
    "strategy",
    "seed",
    "max_grad_norm",
    "compile",
)  # and the strategy's keys, and all of the workload's


def find_checkpoint(strategy: Strategy) -> Checkpoint | None:
    """A collective. A restarted job has checkpoints of its own, which come before `resume_from`."""
    ctx = strategy.ctx
    if ctx.job.resume_from is None and not ctx.job.max_restarts:
        return None
    checkpoint = _on_rank_0(ctx, lambda: _choose(ctx, strategy))
    box = [checkpoint]
    dist.broadcast_object_list(box, src=0)
    if box[0] is not None and box[0].manifest.shards:
        require_on_all_ranks(ctx, box[0].shards)
    return box[0]


def resume(checkpoint: Checkpoint, state: TrainingState, loop: Loop) -> None:
    """A collective."""
    ctx, step = loop.ctx, checkpoint.manifest.step
    if state.schedule.has_hidden_scheduler:
        raise InvalidInput(
            f"workload={ctx.job.workload.name} steps a learning-rate scheduler itself, which a resume would start "
            f"from its beginning. {HAND_IT_OVER} The checkpoint then fits as it is."
        )
    saved = _on_rank_0(ctx, lambda: _read(checkpoint, state))
    own: list[Any] = [None]
    ranks = [*saved.pop("ranks"), *[None] * ctx.world_size][: ctx.world_size] if saved else None
    dist.scatter_object_list(own, ranks, src=0)

    last_batches = None
    for index in range(step):
        batches = loop.feed.take(Step(index, None))
        if index == step - 1:
            last_batches = fingerprint(batches)
        if index < loop.strategy.rehearsed_updates:
            loop.rehearse(Step(index, None), batches)
    ctx.wait_for_all()  # one rank's data may be much slower to pass over
    try:
        state.load(saved, own[0], checkpoint)
    except pickle.UnpicklingError:
        raise _holds_code(checkpoint.shards) from None

    same: list[Any] = [None] * ctx.world_size
    dist.all_gather_object(same, own[0] and last_batches == own[0]["last_batches_crc32"])
    if saved is not None:  # on rank 0
        path = checkpoint.path
        ctx.add_info(resumed_from=str(path.relative_to(ctx.files.folder) if ctx.files.folder in path.parents else path))
        ctx.add_metrics(resumed_at_step=step)
        if step == ctx.job.total_steps:
            ctx.add_note(f"The checkpoint is after all {step} updates, so none was left. Raise steps to train on.")
        if (their_size := checkpoint.manifest.config["world_size"]) != ctx.world_size:
            ctx.add_note(
                f"The resume is not exact: the checkpoint's job had world_size={their_size}, so the order of the data "
                f"differs. Each rank goes on after the batches of its first {counted(step, 'update')} in this job."
            )
        elif strayed := [rank for rank, is_same in enumerate(same) if not is_same]:
            ctx.add_note(
                f"The resume is not exact: on {ranks_phrase(strayed)} the batches of step {step - 1} are not those "
                "that the checkpoint's job had. The data or its packing has changed, or its order does not follow "
                "from the seed."
            )
        if difference := _other_schedule(checkpoint, saved, state):
            ctx.add_note(f"The resume is not exact: {difference}.")


class UnsavedScheduleCheck(Hooks):
    """A workload that sets the learning rate by hand may count its steps where no checkpoint sees them."""

    def __init__(self, ctx: Context, schedule: Schedule) -> None:
        self._ctx, self._schedule, self._first_rates = ctx, schedule, schedule.rates

    def train_end(self, model: object) -> None:
        if self._schedule.scheduler is None and self._schedule.rates != self._first_rates:
            detail = "The resume may not be exact: the workload changes the learning rate itself, maybe by a count"
            self._ctx.add_check("schedule_resumed", None, f"{detail} that no checkpoint holds. {HAND_IT_OVER}")


class MarkBeginning(Hooks):
    """Records when the first step begins, which is where the time that a restart lost ends."""

    def __init__(self, ctx: Context, checkpoint: Checkpoint | None) -> None:
        self._ctx, self._manifest = ctx, checkpoint and checkpoint.manifest

    def train_begin(self, model: object) -> None:
        step, saved_at = (self._manifest.step, self._manifest.time) if self._manifest else (0, None)
        if self._ctx.rank == 0:
            write_beginning(RunFolder(self._ctx.files.folder), Beginning(time.time(), step, saved_at))


def _choose(ctx: Context, strategy: Strategy) -> Checkpoint | None:
    checkpoint, flaws = newest_intact(ctx.files.folder)
    if checkpoint is None and ctx.job.resume_from is not None:
        checkpoint, more_flaws = named_checkpoint(ctx.job.resume_from)
        flaws += more_flaws
    if flaws:
        instead = f"the older {checkpoint.path.name}" if checkpoint else "step 0"
        ctx.add_note(f"{' '.join(flaws)} The job goes on from {instead}.")
    if checkpoint is not None:
        _compare_jobs(ctx, strategy, checkpoint)
    return checkpoint


def _compare_jobs(ctx: Context, strategy: Strategy, checkpoint: Checkpoint) -> None:
    job, step = ctx.job, checkpoint.manifest.step
    theirs = {"strategy": "ddp"} | checkpoint.manifest.config  # it was the only one before it had a key
    ours = command_line_keys(RunFolder(ctx.files.folder).read_job())
    must_match = _MUST_MATCH | strategy.keys_to_keep(theirs)
    if theirs.get("world_size") != ours["world_size"]:  # the place is lost anyway, and the global batch may be kept
        del must_match["grad_accum"]
    for key, reason in must_match.items():
        if theirs.get(key) != ours[key]:
            was = f"{key}={show(theirs.get(key))}"
            raise InvalidInput(
                f"{key}={show(ours[key])}, but {checkpoint.path} was written with {was}, and {reason}. Use {was}."
            )
    if step > job.total_steps:
        raise InvalidInput(
            f"{checkpoint.path} is after {step} updates, but this job ends after {job.total_steps}. "
            f"Use steps={step - job.warmup_steps + 1} or more: they count from the first job's beginning."
        )
    shaping = _SHAPE_THE_LOSSES + strategy.shaping_keys
    keys = [key for key in ours if key in theirs and (key in shaping or key.startswith("workload."))]
    if changed := [f"{key}={show(ours[key])} (was {show(theirs[key])})" for key in keys if ours[key] != theirs[key]]:
        ctx.add_note(f"The losses may part from those of the checkpoint's job: this one has {name_some(changed)}.")


def _other_schedule(checkpoint: Checkpoint, saved: State, state: TrainingState) -> str | None:
    """How the learning rates from here on differ from those that the checkpoint's job would have had."""
    job, schedule, config = state.ctx.job, state.schedule, checkpoint.manifest.config
    if (theirs := rates_of(saved["optimizer"]["param_groups"])) != schedule.rates:
        here, there = (name_some([f"{rate:.9g}" for rate in rates]) for rates in (schedule.rates, theirs))
        return (
            f"the learning rate of step {checkpoint.manifest.step} is {here}, and was {there} in the checkpoint's job"
        )
    if saved.get("scheduler") not in (None, schedule.state_dict()):
        return "the scheduler is not that of the checkpoint's job, so later learning rates may differ"
    if schedule.scheduler is not None and config["warmup_steps"] + config["steps"] != job.total_steps:
        return "this job has another length than the checkpoint's, so its scheduler's later learning rates may differ"
    return None


def _read(checkpoint: Checkpoint, state: TrainingState) -> State:
    try:
        saved = torch.load(checkpoint.state_file, map_location="cpu", weights_only=True, mmap=True)
        misfit = state.misfit(saved)
    except pickle.UnpicklingError:
        raise _holds_code(checkpoint.state_file) from None
    except (RuntimeError, OSError, KeyError, TypeError) as error:
        raise InvalidInput(
            f"{checkpoint.state_file} cannot be read as a checkpoint ({error!r}). Use one as ddp_lab wrote it."
        ) from None
    if misfit:
        raise InvalidInput(
            f"{checkpoint.path} holds {misfit}. Give this job the workload's keys that its checkpoint.json lists."
        )
    return saved


def _holds_code(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} holds more than tensors and plain values, and is not loaded, since that could run any code. "
        "Use a checkpoint as ddp_lab wrote it."
    )


def _on_rank_0(ctx: Context, work: Callable[[], T]) -> T | None:
    """The others wait without a timeout and get None. If rank 0 refuses, all do."""
    result, refusal = None, [""]
    if ctx.rank == 0:
        try:
            result = work()
        except InvalidInput as error:
            refusal = [str(error)]
    ctx.wait_for_all()
    dist.broadcast_object_list(refusal, src=0)
    if refusal[0]:
        raise InvalidInput(refusal[0])
    return result
