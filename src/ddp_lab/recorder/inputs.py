"""Fingerprints of what a rank trains on: each step's inputs, and the order of each shuffled epoch."""

import itertools
import time
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ddp_lab.core.runs.events import Epoch
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device, is_plain, sample, sample_bytes

_HASHED_TENSORS = 3  # of a step
_HASHED_ELEMENTS = 512
# Fewer could come in the same order by chance.
_ORDER_INDICES = 12


class StepInputs:
    model: int | None = None  # the first that took any; a later one is given the same samples, or its outputs
    elements: int = 0
    samples: int = 0
    hash: int | None = None  # on a GPU it is filled in later
    hashed: int = 0

    def add(self, data: Any, model: int, step: int, device: Device) -> None:
        self.model = model if self.model is None else self.model
        is_first = model == self.model
        # The same steps on every rank. Duplicated data lasts, so a long job need not be hashed throughout.
        hashes = (step < 64 or step % 16 == 0) and not device.capturing
        for tensor in tensors_in(data, depth=4):
            if type(tensor) is not torch.Tensor or tensor.is_nested or not tensor.dim():
                continue
            self.elements += tensor.numel()
            self.samples += tensor.size(0) if is_first else 0
            is_first = False
            if hashes and self.hashed < _HASHED_TENSORS and is_plain(tensor):
                self.hashed += 1
                device.fetch(tensor if tensor.is_cpu else sample(tensor, _HASHED_ELEMENTS), self._mix)

    def merge(self, other: "StepInputs") -> None:
        self.elements, self.samples = self.elements + other.elements, self.samples + other.samples
        if other.hash is not None:
            self.hash = zlib.crc32(other.hash.to_bytes(4), self.hash or 0)

    def _mix(self, values: torch.Tensor) -> None:
        self.hash = zlib.crc32(sample_bytes(values, _HASHED_ELEMENTS), self.hash or 0)


@dataclass
class _Pass:
    """One pass over a data set."""

    dataset: int
    where: str | None
    indices: list[Any] = field(default_factory=list)
    trained: int = 0  # batches that a backward pass followed
    previous_order: int | None = None
    order: int | None = None


class Epochs:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers = itertools.count()
        # By the data set's id, since a loader may be made anew for each epoch.
        self._passes: dict[int, _Pass] = {}
        self._served: _Pass | None = None

    def began(self, loader: DataLoader[Any], where: str | None) -> None:
        key = id(loader.dataset)
        last = self._passes.get(key)
        if not _shuffles(loader):
            self._passes.pop(key, None)
            return
        if last is None:
            try:
                weakref.finalize(loader.dataset, self._passes.pop, key, None).atexit = False
            except TypeError:  # a plain list cannot be followed, so only its loader is
                weakref.finalize(loader, self._passes.pop, key, None).atexit = False
        self._passes[key] = _Pass(last.dataset if last else next(self._numbers), where)
        if last is not None:
            self._passes[key].previous_order = last.previous_order if last.order is None else last.order

    def drew(self, dataset: Any, indices: Any) -> None:
        current = self._passes.get(id(dataset))
        if current is not None and len(current.indices) < _ORDER_INDICES:
            current.indices += [i for i in (indices if isinstance(indices, list) else [indices]) if isinstance(i, int)]

    def served(self, dataset: Any) -> None:
        self._served = self._passes.get(id(dataset))

    def trained(self) -> None:
        """A validation loader may repeat its order, and so may a peek at the first batch."""
        current, self._served = self._served, None
        if current is None or current.order is not None:
            return
        current.trained += 1
        if (
            current.trained >= 2
            and len(set(current.indices)) >= _ORDER_INDICES // 2
            and len(current.indices) >= _ORDER_INDICES
        ):
            current.order = zlib.crc32(repr(current.indices[:_ORDER_INDICES]).encode())
            record = Epoch(
                time.time(), self._recorder.step, current.dataset, current.order, current.previous_order, current.where
            )
            self._recorder.journal.event(record)


def _shuffles(loader: DataLoader[Any]) -> bool:
    """Libraries wrap samplers in samplers, so follow the chain."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(5):
        if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
            return True
        if getattr(sampler, "shuffle", None) is True:
            return True
        sampler = getattr(sampler, "__dict__", {}).get("batch_sampler", getattr(sampler, "sampler", None))
    return False
