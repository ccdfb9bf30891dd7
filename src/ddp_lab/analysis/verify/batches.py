"""Gives the reference the global batches of the job, and checks afterwards that it really had them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise, zip_longest

from ddp_lab.analysis.verify.sides import Side, Update
from ddp_lab.core.runs.sketches import Pass, Replay

Batches = list[list[int]]


def plan_replay(job: Side, world_size: int, micro_batches: int | None = None) -> Replay:
    """For a reference of `world_size` ranks. It takes `micro_batches` for an update, by default as many as the job."""
    theirs = micro_batches_of(job)
    ours = micro_batches or theirs
    replay = Replay([[] for _ in range(world_size)], rates=[update.rates for update in job.updates])
    replay.forecast_at = next((step.update for step in job.all_steps() if step.turns is not None), None)
    everyones = [job.passes(rank) for rank in range(job.world_size)]
    most: dict[str, int] = {}
    for key in dict.fromkeys(key for passes in everyones for key in passes):
        drawn = [passes[key] for passes in everyones if key in passes]
        if not all(each.batches for each in drawn):
            continue
        distinct, groups = _distinct([each.batches or [] for each in drawn])
        shares = [groups[rank % len(groups)] for rank in range(world_size)]  # tensor parallelism keeps its groups
        has_ended = all(each.has_ended for each in drawn)
        dealt = _deal(distinct, max(shares) + 1, Fraction(ours, theirs), theirs, has_ended)
        for rank, share in enumerate(shares):
            replay.passes[rank].append(replace(drawn[0], batches=dealt[share], has_ended=has_ended))
        if len(distinct[0]) > most.get(drawn[0].dataset, 0) and drawn[0].length:
            most[drawn[0].dataset] = len(distinct[0])
            replay.lengths[drawn[0].dataset] = math.ceil(_length(job, drawn[0], distinct) * ours / theirs)
    return replay


def micro_batches_of(side: Side) -> int:
    first = side.updates[0]
    return max(1, first.backwards // (first.first.overflows + 1))


def _distinct(ranks: Sequence[Batches]) -> tuple[list[Batches], list[int]]:
    """Ranks that drew the same batches count once. Also returns each rank's place among those that count."""
    distinct: list[Batches] = []
    groups = []
    for batches in ranks:
        same = (index for index, other in enumerate(distinct) if all(map(list.__eq__, batches, other)))
        groups.append(next(same, len(distinct)))
        if groups[-1] == len(distinct):
            distinct.append(batches)
    return distinct, groups


def _deal(ranks: list[Batches], shares: int, ratio: Fraction, in_update: int, has_ended: bool) -> list[Batches]:
    """The same samples for each update, in `ratio` as many micro-batches, to `shares` ranks."""
    if ratio == 1 and shares == len(ranks):
        return ranks
    rounds = list(zip_longest(*ranks, fillvalue=list[int]()) if has_ended else zip(*ranks, strict=False))
    at_once = 1 if ratio == 1 else in_update
    dealt: list[Batches] = [[] for _ in range(shares)]
    for start in range(0, len(rounds), at_once):
        together = rounds[start : start + at_once]
        samples = [index for batches in together for batch in batches for index in batch]
        pieces = math.ceil(len(together) * ratio) * shares
        for piece, (low, high) in enumerate(pairwise(len(samples) * n // pieces for n in range(pieces + 1))):
            if high > low:
                dealt[piece % shares].append(samples[low:high])
    return dealt


def _length(job: Side, drawn: Pass, ranks: Sequence[Batches]) -> int:
    """An epoch's. A resumed pass is shorter, and a loader that Accelerate has yet to shard is longer."""
    at_most = int(drawn.dataset.rpartition(" ")[2]) / sum(len(batches[0]) for batches in ranks) + 1
    told = job.ranks[0][-1].lengths.get(drawn.dataset, [])
    return max([drawn.length, *(length for length in told if length <= at_most)])


def is_replayed(job: Side, reference: Side, index: int) -> bool:
    """Whether loaders have given both sides the same samples, up to that update."""
    feeding = [
        {key for update in side.updates[: index + 1] for steps in update.steps for s in steps for key in s.fed_by}
        for side in (job, reference)
    ]
    ratio = Fraction(micro_batches_of(reference), micro_batches_of(job))
    pairs = zip(job.updates[: index + 1], reference.updates, strict=False)
    if (
        feeding[0] != feeding[1]
        or not feeding[0]
        or any(math.ceil(a.backwards * ratio) != b.backwards for a, b in pairs)
    ):
        return False
    theirs, ours = _samples(job), _samples(reference)
    for key in feeding[0]:
        if key is None or not ours[key] or not all(key in job.passes(rank) for rank in range(job.world_size)):
            return False
        if any(len(theirs[key][sample] | hashes) > 1 for sample, hashes in ours[key].items()):
            return False
        if len(set[int]().union(*ours[key].values())) == 1:  # hashes that tell no samples apart prove nothing
            return False
    return True


def _samples(side: Side) -> dict[str, dict[int, set[int]]]:
    """By pass and index, what the ranks found there."""
    found: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for step in side.all_steps():
        for key, samples in step.samples.items():
            for sample, digest in samples:
                found[key][sample].add(digest)
    return found


def rows_of(update: Update, *, replicas_count: bool = False) -> Counter[int]:
    """The rows that went into the model."""
    ranks = [tuple(row for step in steps for row in step.rows) for steps in update.steps]
    return Counter(row for rows in (ranks if replicas_count else set(ranks)) for row in rows)
