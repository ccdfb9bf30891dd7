"""Takes each update's micro-batches from the workload, and has the next update's prepared meanwhile."""

import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.step import Step
from ddp_lab.distributed.randomness import RandomState, random_state, restore_random_state, seed_everything
from ddp_lab.training.batch import Batch
from ddp_lab.training.context import Context
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.threads import side_thread


class Feed:
    """Update n trains on the `grad_accum` batches after the first `n * grad_accum`, prepared ahead or not."""

    def __init__(self, ctx: Context, workload: Recipe, numerics: Numerics) -> None:
        self._ctx, self._numerics = ctx, numerics
        self._stream = iter(workload.batches(ctx))
        self._random: RandomState | None = None if workload.prefetches() else random_state(ctx.device)
        seed_everything(ctx.job.seed + 1 + ctx.world_size + ctx.rank)  # the model's dropout has a stream apart
        self._thread = side_thread(ctx.device, "input") if workload.prefetches() else None
        self._ahead: Future[list[Batch]] | None = None

    def take(self, step: Step) -> list[Batch]:
        """Waits for the batches, and puts them on the device. An error in preparing them is raised here."""
        job = self._ctx.job
        ahead, self._ahead = self._ahead, None
        batches = self._read() if ahead is None else ahead.result()
        if len(batches) < job.grad_accum:
            raise InvalidInput(
                f"workload={job.workload.name} ran out of batches on rank {self._ctx.rank} at step {step.index} "
                f"of {job.total_steps}. Lower steps={job.steps}, or let batches() go on to another epoch."
            )
        if not isinstance(batches[0], Batch):
            raise InvalidInput(
                f"workload={job.workload.name} yields a {type(batches[0]).__name__}. "
                "Let batches() yield ddp_lab.Batch(data, samples=...)."
            )
        return [dataclasses.replace(batch, data=self._numerics.place(batch.data)) for batch in batches]

    def prepare_after(self, step: Step) -> None:
        """Begin on the next update's batches, if there is one and they are not under way."""
        if self._thread is None or self._ahead is not None:
            return
        if step.index + 1 < self._ctx.job.total_steps:
            self._ahead = self._thread.submit(self._read)
        else:
            self._thread.shutdown(wait=False)

    def _read(self) -> list[Batch]:
        with self._own_generators():
            return list(itertools.islice(self._stream, self._ctx.job.grad_accum))

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """What the batches draw from the global generators must not depend on what the model drew in between.

        A resumed job then finds the same batches again without running the model, also behind `shuffle=True`.
        """
        if self._random is None:
            yield
            return
        device = self._ctx.device
        models = random_state(device)
        restore_random_state(self._random, device)
        try:
            yield
        finally:
            self._random = random_state(device)
            restore_random_state(models, device)
