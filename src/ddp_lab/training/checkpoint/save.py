"""`checkpoint_every`: rank 0 gathers what each rank has of its own, and writes all as one checkpoint."""

import dataclasses
import shutil
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted, name_some
from ddp_lab.core.runs.checkpoints import FOLDER, prune, write_checkpoint
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.step import Step
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.batch import Batch
from ddp_lab.training.checkpoint.state import State, TrainingState
from ddp_lab.training.checks.replicas import checksum, is_finite
from ddp_lab.training.context import Context
from ddp_lab.training.hooks import Hooks
from ddp_lab.training.schedule import HAND_IT_OVER
from ddp_lab.training.wrapper import Wrapper

_CHECK = "checkpoints_saved"


class Checkpointer(Hooks):
    """It must be the first listener. It saves between two steps, when the first has its line in the metrics."""

    def __init__(self, ctx: Context, state: TrainingState, every: int) -> None:
        self._ctx, self._state, self._every = ctx, state, every
        self._due: int | None = None  # the updates that will be done by then
        self._batches: list[Batch] = []
        self._saved, self._spent_s = 0, 0.0

    def train_begin(self, model: Wrapper) -> None:
        self._module = model.module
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
        ctx, step, began = self._ctx, self._due, time.perf_counter()
        if step is None:
            return
        weights = [p.detach() for p in self._module.parameters()]
        own = self._state.own(step, self._batches), list(map(checksum, weights)), all(map(is_finite, weights))
        gathered: list[Any] = [None] * ctx.world_size
        dist.gather_object(own, gathered if ctx.rank == 0 else None, dst=0)
        self._due, self._batches = None, []
        # The training is worth more than one checkpoint, and a bad one must not push out the good ones.
        if ctx.rank == 0 and (obstacle := self._save(step, *zip(*gathered, strict=True))):
            detail = f"The checkpoint of step {step} could not be written ({obstacle}). Earlier ones remain."
            ctx.log.error(detail)
            ctx.add_check(_CHECK, False, detail, step)
        ctx.wait_for_all()  # a large state may take longer than timeout_s
        self._spent_s += time.perf_counter() - began

    def _save(self, step: int, ranks: Sequence[State], sums: Sequence[list[int]], finite: Sequence[bool]) -> str | None:
        """Returns what stood in the way."""
        if not all(finite):
            return "the weights hold NaN or infinity"
        if any(each != sums[0] for each in sums):
            return "the ranks' weights differ"
        try:
            return self._write(step, self._state.shared() | {"ranks": list(ranks)})
        except OSError as error:
            return str(error.strerror)

    def _write(self, step: int, state: State) -> str | None:
        ctx = self._ctx
        config = command_line_keys(RunFolder(ctx.files.folder).read_job())  # as written, so without its secrets
        saved = write_checkpoint(ctx.files.folder, step, config, lambda file: torch.save(state, file), ctx.on_progress)  # type: ignore[arg-type]
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(saved.state_file):
            shutil.rmtree(saved.path)
            if self._saved:
                return f"its {name_some(unsafe)} could be loaded only by running pickled code"
            raise InvalidInput(
                f"The state of workload={ctx.job.workload.name} holds {name_some(unsafe)}, which could be loaded only "
                "by running pickled code. Keep only tensors and plain values in the state_dict of its model, "
                "optimizer and scheduler."
            )
        self._saved += 1
        prune(saved, ctx.job.checkpoint_keep)
        return None


def command_line_keys(job: dict[str, Any]) -> dict[str, Any]:
    """A job's own keys and those of its workload, with each group by the name of its option."""
    keys = {key: value.get("_name_") if isinstance(value, dict) else value for key, value in job.items()}
    keys |= {f"workload.{key}": value for key, value in job["workload"].items() if not key.startswith("_")}
    return {key: value for key, value in keys.items() if value is not None or not isinstance(job.get(key), dict)}
