"""Rounds packed batches up to a few sizes, since a CUDA graph serves only one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ddp_lab.workloads.sft.examples import Example

_RUNGS_A_DEVIATION = 2.5  # at least; more would waste fewer tokens, and take longer to capture
_SPARE_DEVIATIONS = 1.5  # of labels; the few batches that have more take a higher rung
_MOST_RUNGS_UP = 4  # where few tokens have a label, one long answer would else take many times the batch's tokens


class Size(NamedTuple):
    tokens: int  # with the filler: one more example, which has no label
    labelled: int
    longest: int


class Ladder:
    """The rungs follow from the data set alone, so a batch is the same in a longer job and after a resume."""

    def __init__(self, examples: Sequence[Example], batch_size: int, prefix: int = 0) -> None:
        self._prefix = prefix  # a batch has it once, so the lengths here leave it out
        self._lengths = lengths = numpy.array([len(example.tokens) - prefix for example in examples])
        self._labels = labels = numpy.array([example.label_count for example in examples])
        self._labelled_share = float(labels.sum() / lengths.sum())
        spread = math.sqrt(batch_size)
        self._spare_labels = _SPARE_DEVIATIONS * spread * float((labels - self._labelled_share * lengths).std())
        self._rung = 2 ** int(math.log2(max(8, spread * lengths.std() / _RUNGS_A_DEVIATION)))
        self._longest, self._fewest_in_others = int(lengths.max()), (batch_size - 1) * int(lengths.min())

    def size_of_rows(self, rows: Sequence[int]) -> Size:
        return self._size(int(self._lengths[rows].sum()), int(self._labels[rows].sum()))

    def size_of(self, examples: Sequence[Example]) -> Size:
        return self._size(sum(len(e.tokens) - self._prefix for e in examples), sum(e.label_count for e in examples))

    def _size(self, own_tokens: int, labels: int) -> Size:
        tokens = self._prefix + own_tokens
        rungs = [self._round_up(tokens + 1) + up * self._rung for up in range(_MOST_RUNGS_UP + 1)]
        rung = next((rung for rung in rungs if self._room_for_labels(rung) >= labels), rungs[0])
        room = self._room_for_labels(rung)
        while room < labels:
            room = min(rung, 2 * room)
        filler, longest = rung - tokens, min(self._longest, rung - self._fewest_in_others)
        return Size(rung, room, self._prefix + (longest if filler <= longest else self._round_up(filler)))

    def _room_for_labels(self, tokens: int) -> int:
        return min(tokens, math.ceil(self._labelled_share * (tokens - self._prefix) + self._spare_labels))

    def _round_up(self, tokens: int) -> int:
        return -(-tokens // self._rung) * self._rung
