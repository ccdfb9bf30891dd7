"""`checkpoint_every`: rank 0 gathers what each rank has of its own, and writes all as one checkpoint.

Under a sharded strategy each rank first writes its own part into the same draft, which rank 0 then completes.
"""

import dataclasses
import os
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted, name_some, ranks_phrase
from ddp_lab.core.runs.checkpoints import FOLDER, Sums, prune, seal, shards_of_draft, start_draft, write_checkpoint
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.step import Step
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.batch import Batch
from ddp_lab.training.checkpoint.state import State, TrainingState
from ddp_lab.training.checks.replicas import checksum, is_finite
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.schedule import HAND_IT_OVER
from ddp_lab.training.strategies.base import Strategy
from ddp_lab.training.wrapper import Wrapper

T = TypeVar("T")
_CHECK = "checkpoints_saved"


class Checkpointer(Hooks):
    """It must be the first listener. It saves between two steps, when the first has its line in the metrics."""

    def __init__(self, ctx: Context, state: TrainingState, every: int, run: Path) -> None:
        self._ctx, self._state, self._every, self._run = ctx, state, every, run
        self._due: int | None = None  # the updates that will be done by then
        self._batches: list[Batch] = []
        self._saved, self._spent_s = 0, 0.0

    def train_begin(self, model: Wrapper) -> None:
        if self._state.schedule.has_hidden_scheduler:
            self._ctx.add_note(
                "The workload steps a learning-rate scheduler itself, so no job of it can resume from these "
                f"checkpoints. {HAND_IT_OVER}"
            )

    def step_begin(self, step: Step) -> None:
        self._save_if_due()
        done = step.index + 1
        if done % self._every == 0 or done == self._ctx.job.total_steps:
            self._due = done

    def batch_loaded(self, step: Step, batch: Batch) -> Batch:
        if self._due is not None:  # a copy, since the forward pass may change it in place
            self._batches.append(dataclasses.replace(batch, data=map_tensors(torch.clone, batch.data)))
        return batch

    def train_end(self, model: Wrapper) -> None:
        self._save_if_due()
        if self._ctx.rank == 0:
            self._ctx.add_metrics(checkpoint_time_s=round(self._spent_s, 4))
            self._ctx.add_check(_CHECK, True, f"{counted(self._saved, 'checkpoint')} written to {FOLDER}/.")

    def _save_if_due(self) -> None:
        ctx, strategy, step, began = self._ctx, self._state.strategy, self._due, time.perf_counter()
        if step is None:
            return
        weights = strategy.own_weights().values()
        healths = ctx.gather((strategy.replicas[0], hash(tuple(map(checksum, weights))), all(map(is_finite, weights))))
        ranks: list[Any] = [None] * ctx.world_size
        dist.gather_object(self._state.own(step, self._batches), ranks if ctx.rank == 0 else None, dst=0)
        self._due, self._batches = None, []
        # The training is worth more than one checkpoint, and a bad one must not push out the good ones.
        if not all(finite for _, _, finite in healths):
            obstacle: str | None = "the weights hold NaN or infinity"
        elif any(sums != healths[first_replica][1] for first_replica, sums, _ in healths):
            obstacle = "the ranks' weights differ"
        else:
            obstacle = self._save(step, ranks)
        if obstacle and ctx.rank == 0:
            detail = f"The checkpoint of step {step} could not be written ({obstacle}). Earlier ones remain."
            ctx.log.error(detail)
            ctx.add_check(_CHECK, False, detail, step)
        ctx.wait_for_all()  # a large state may take longer than timeout_s
        self._spent_s += time.perf_counter() - began

    def _save(self, step: int, ranks: list[State]) -> str | None:
        """A collective. Returns what stood in the way."""
        try:
            shards = self._write_shards(step) if self._state.strategy.writes_shards else None
            if self._ctx.rank == 0:
                self._write(step, self._state.shared() | {"ranks": ranks}, shards)
        except OSError as error:
            return str(error.strerror)
        except pickle.PicklingError as error:
            if self._saved:
                return f"its {name_some(error.args)} could be loaded only by running pickled code"
            raise InvalidInput(
                f"The state of workload={self._ctx.job.workload.name} holds {name_some(error.args)}, which could be "
                "loaded only by running pickled code. Keep only tensors and plain values in the state_dict of its "
                "model, optimizer and scheduler."
            ) from None
        self._saved += 1
        return None

    def _write_shards(self, step: int) -> Sums:
        """All ranks succeed, or all raise the same error and leave no draft behind."""
        ctx, folder = self._ctx, shards_of_draft(self._run, step)
        try:
            self._together(lambda: start_draft(self._run, step, with_shards=True) if ctx.rank == 0 else None)
            with _showing_growth(folder, ctx.on_progress):
                self._together(lambda: self._state.strategy.save_shards(folder))
            # A network file system may be late in showing a rank the files that the others have made.
            listings = self._together(lambda: set(os.listdir(folder)))
            seers = {
                name: [r for r, seen in enumerate(listings) if name in seen] for name in sorted(set().union(*listings))
            }
            own = [name for turn, (name, ranks) in enumerate(seers.items()) if ranks[turn % len(ranks)] == ctx.rank]
            parts = self._together(lambda: seal(folder, own, ctx.on_progress))
        except (OSError, pickle.PicklingError):
            if ctx.rank == 0:
                shutil.rmtree(folder.parent, ignore_errors=True)
            raise
        return {name: sums for part in parts for name, sums in part.items()}

    def _together(self, work: Callable[[], T]) -> list[T]:
        outcome: Any
        try:
            outcome = work()
        except (OSError, pickle.PicklingError) as error:
            outcome = error
        outcomes = self._ctx.gather(outcome)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def _write(self, step: int, state: State, shards: Sums | None) -> None:
        ctx = self._ctx
        config = command_line_keys(RunFolder(ctx.files.folder).read_job())  # as written, so without its secrets
        save: Any = partial(torch.save, state)
        saved = write_checkpoint(ctx.files.folder, step, config, save, ctx.on_progress, shards)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(saved.state_file):
            shutil.rmtree(saved.path)
            raise pickle.PicklingError(*unsafe)
        prune(saved, ctx.job.checkpoint_keep)


def folder_to_save_in(strategy: Strategy) -> Path:
    """A collective: rank 0's run folder. If the ranks are to write shards, it must be the very same for them all."""
    ctx = strategy.ctx
    if not (strategy.writes_shards and ctx.job.checkpoint_every):
        return ctx.files.folder
    with tempfile.TemporaryDirectory(dir=ctx.files.folder, prefix=".") if ctx.rank == 0 else nullcontext("") as own:
        mark = Path(ctx.gather(own)[0])
        require_on_all_ranks(ctx, mark)
    return mark.parent


def require_on_all_ranks(ctx: Context, folder: Path) -> None:
    """A collective."""
    if blind := [rank for rank, is_seen in enumerate(ctx.gather(folder.is_dir())) if not is_seen]:
        raise InvalidInput(
            f"Each rank writes and reads its own part of a sharded checkpoint, but {ranks_phrase(blind)} cannot see "
            f"{folder.parent}. Put it on a file system that all nodes share, for example with output_root."
        )


@contextmanager
def _showing_growth(folder: Path, on_progress: Callable[[], None]) -> Iterator[None]:
    """The libraries give no sign of life while they write, and a slow disk must not pass for a hang."""
    done = threading.Event()

    def watch() -> None:
        before = 0
        while not done.wait(1):
            with suppress(OSError):
                if (size := sum(path.stat().st_size for path in folder.iterdir())) != before:
                    before = size
                    on_progress()

    threading.Thread(target=watch, name="ddp_lab checkpoint", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def command_line_keys(job: dict[str, Any]) -> dict[str, Any]:
    """A job's own keys and those of its workload and strategy, with each group by the name of its option."""
    keys = {key: value.get("_name_") if isinstance(value, dict) else value for key, value in job.items()}
    for group in ("workload", "strategy"):
        keys |= {f"{group}.{key}": value for key, value in job[group].items() if not key.startswith("_")}
    return {key: value for key, value in keys.items() if value is not None or not isinstance(job.get(key), dict)}
