"""Notes which samples a rank's DataLoaders draw, and has a reference's loaders draw those of all the ranks."""

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddp_lab.core.frames import calling_line, shorten
from ddp_lab.core.runs.sketches import OptimizerStep, Pass
from ddp_lab.distributed.torch_private import hidden_from_compiler
from ddp_lab.recorder.verify.chance import Draws, random_state, seeding
from ddp_lab.recorder.verify.hashes import hash_of

_FETCHED = "ddp_lab's batch"  # marks a batch on its way from a worker, with what is known of it


@dataclass
class _Iteration:
    record: Pass
    planned: Pass | None = None
    samples: list[tuple[int, int]] = field(default_factory=list)


class Loaders:
    """It patches every process of the script, since workers fetch the batches."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self.planned: list[Pass] = []
        self.planned_lengths: dict[str, int] = {}
        self.last_served: str | None = None  # the key of the pass that gave the latest batch
        self._begun: Counter[tuple[str, str]] = Counter()
        self._active: dict[str, _Iteration] = {}  # since the last report
        self._lengths: dict[str, set[int]] = defaultdict(set)
        self._patch()

    def report(self, step: OptimizerStep) -> None:
        step.lengths = {dataset: sorted(lengths) for dataset, lengths in self._lengths.items()}
        for key, iteration in list(self._active.items()):
            step.passes.append(iteration.record)
            step.samples[key], iteration.samples = iteration.samples, []
        self._active = {}

    def _patch(self) -> None:
        iterate, length = DataLoader.__iter__, DataLoader.__len__
        next_index, next_batch = _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__
        fetch = _MapDatasetFetcher.fetch

        def __iter__(loader: DataLoader[Any]) -> Any:
            self._draws.watch()
            with self._unnoted():
                return iterate(loader)

        def __len__(loader: DataLoader[Any]) -> int:
            own, dataset = length(loader), _describe(loader.dataset)
            self._lengths[dataset].add(own)
            return self.planned_lengths.get(dataset, own)

        def _next_index(iterator: Any) -> Any:
            return self._next_index(self._iteration_of(iterator), lambda: next_index(iterator))

        def __next__(iterator: Any) -> Any:
            with self._unnoted():
                batch = next_batch(iterator)
            return self._served(self._iteration_of(iterator), batch)

        def fetch_seeded(fetcher: Any, indices: Any) -> Any:
            return self._fetch(fetcher, indices) if _are_indices(indices, fetcher) else fetch(fetcher, indices)

        for owner, patch in [(DataLoader, __iter__), (DataLoader, __len__)]:
            setattr(owner, patch.__name__, patch)
        _BaseDataLoaderIter._next_index = _next_index  # type: ignore[method-assign]
        _BaseDataLoaderIter.__next__ = hidden_from_compiler(__next__, with_callees=True)  # type: ignore[method-assign, assignment]
        _MapDatasetFetcher.fetch = fetch_seeded  # type: ignore[method-assign]

    @contextmanager
    def _unnoted(self) -> Iterator[None]:
        """A sampler's draws show in the indices."""
        was_paused, self._draws.is_paused = self._draws.is_paused, True
        try:
            yield
        finally:
            self._draws.is_paused = was_paused

    def _iteration_of(self, iterator: Any) -> _Iteration:
        """With persistent workers one iterator serves every epoch, each with a new iterator over the sampler."""
        sampler, iteration = vars(iterator).get("ddp_lab_iteration", (None, None))
        if sampler is not iterator._sampler_iter:
            iteration = self._begin(iterator)
            iterator.ddp_lab_iteration = iterator._sampler_iter, iteration
        return self._active.setdefault(iteration.record.key, iteration)

    def _begin(self, iterator: Any) -> _Iteration:
        dataset, line = _describe(iterator._dataset), calling_line() or ""
        number = self._begun[dataset, line]
        self._begun[dataset, line] += 1
        sampler = iterator._index_sampler
        draws_batches = iterator._auto_collation or hasattr(sampler, "batch_size")  # as sampler=BatchSampler(...)
        if isinstance(iterator._dataset, IterableDataset) or not draws_batches:
            return _Iteration(Pass(dataset, line, number, batches=None))
        candidates = [each for each in self.planned if (each.dataset, each.number) == (dataset, number)]
        # With other arguments, the reference may have its loop on another line.
        planned = max(candidates, key=lambda each: (each.line == line, len(each.batches or ())), default=None)
        length = len(sampler) if hasattr(getattr(sampler, "sampler", sampler), "__len__") else 0
        return _Iteration(Pass(dataset, planned.line if planned else line, number, length), planned)

    def _next_index(self, iteration: _Iteration, own: Any) -> Any:
        record, planned = iteration.record, iteration.planned
        if record.batches is None:
            return own()
        try:
            if planned and planned.batches and len(record.batches) < len(planned.batches):
                indices = planned.batches[len(record.batches)]
            elif planned and planned.has_ended:
                raise StopIteration
            else:  # a reference that prefetches further than the ranks did
                indices = own()
        except StopIteration:
            record.has_ended = True
            raise
        if _are_indices(indices):
            record.batches.append(list(map(int, indices)))
        else:
            record.batches = None
        return indices

    def _fetch(self, fetcher: Any, indices: Any) -> dict[str, Any]:
        """Each sample is made from a seed of its own, so that a random augmentation is the same on any rank."""
        dataset, samples = fetcher.dataset, []
        with self._unnoted(), seeding() as seed:
            for index in indices:
                seed(int(index))
                if not getattr(dataset, "__getitems__", None):
                    samples.append(dataset[index])
                elif isinstance(fetched := dataset.__getitems__([index]), list) and len(fetched) == 1:
                    samples += fetched
                else:  # it makes whole batches
                    samples = dataset.__getitems__(indices)
                    break
        is_list = isinstance(samples, list) and len(samples) == len(indices)
        hashes = [[int(index), hash_of(samples[place]) if is_list else 0] for place, index in enumerate(indices)]
        before, state = self._draws.take(), random_state()
        was_paused, self._draws.is_paused = self._draws.is_paused, False
        try:
            batch = fetcher.collate_fn(samples)
        finally:
            drawn, self._draws.seen, self._draws.is_paused = self._draws.seen, before, was_paused
        if not drawn and state != random_state():
            drawn = [(_line_of(fetcher.collate_fn), hash_of(batch))]
        return {_FETCHED: batch, "hashes": hashes, "draws": drawn}

    def _served(self, iteration: _Iteration, batch: Any) -> Any:
        if torch.is_grad_enabled():
            self.last_served = iteration.record.key
        if type(batch) is not dict or _FETCHED not in batch:
            return batch
        iteration.samples += batch["hashes"]
        self._draws.seen += batch["draws"]
        return batch[_FETCHED]


def _describe(dataset: Any) -> str:
    is_sized = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return f"{type(dataset).__name__} of {len(dataset)}" if is_sized else type(dataset).__name__


def _are_indices(indices: Any, fetcher: Any = None) -> bool:
    numpy = sys.modules.get("numpy")
    is_batch = (fetcher is None or fetcher.auto_collation) and hasattr(indices, "__len__")
    whole = (int, torch.Tensor, *([numpy.integer] if numpy else []))
    return is_batch and all(isinstance(index, whole) and not getattr(index, "ndim", 0) for index in indices)


def _line_of(function: Any) -> str:
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return f"{shorten(code.co_filename)}:{code.co_firstlineno}" if code else "the loader's collate_fn"
