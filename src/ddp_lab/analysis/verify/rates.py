"""Tells a learning rate that follows the world size on purpose from one that does so by mistake."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ddp_lab.analysis.verify.patterns import SAME_BATCH, Pattern
from ddp_lab.analysis.verify.sides import Side
from ddp_lab.core.phrases import number
from ddp_lab.core.runs.sketches import OptimizerStep

_Pairs = list[tuple[int, str, float, float]]  # the update, the parameter, the job's rate and the reference's
_ROUNDED_LENGTH = 0.25  # of the way that a rate has moved: what rounding a short schedule's length can change


class Rates(NamedTuple):
    """With an `update`, they differ there. It is a fault if there is a `pattern`, and else it cannot be told."""

    update: int | None = None
    fact: str = ""
    pattern: Pattern | None = None
    note: str | None = None


def compare_rates(job: Side, reference: Side, is_chosen: bool) -> Rates:
    """`is_chosen`: the user has said how the reference is to run."""
    if (among_ranks := _among_ranks(job)) and not _among_ranks(reference):
        return among_ranks
    so_far = _so_far(job, reference, is_chosen)
    if so_far.update is not None:
        return so_far
    places = range(len(job.updates[0].steps[0]))
    coming = (_to_come(job.of_optimizer(place), reference.of_optimizer(place)) for place in places)
    return next(filter(None, coming), so_far)


def _among_ranks(side: Side) -> Rates | None:
    """Where two ranks first step one parameter with different rates."""
    for index, update in enumerate(side.updates):
        firsts: dict[str, tuple[int, float]] = {}
        for rank, shards in enumerate(update.shards):
            for name, rate in ((name, each.rate) for name, each in shards.items() if each.rate is not None):
                other, theirs = firsts.setdefault(name, (rank, rate))
                if not _is_close(rate, theirs):
                    rates = f"{theirs:.6g} on rank {other}, and {rate:.6g} on rank {rank}"
                    advice = "Restore and step the scheduler on every rank alike, and give it only all-reduced metrics."
                    fact = f"At update {index}, the learning rate of {name} is {rates}."
                    return Rates(index, fact, Pattern(None, "", advice))
    return None


def _to_come(job: Sequence[OptimizerStep], reference: Sequence[OptimizerStep]) -> Rates | None:
    """A scheduler that takes more steps for an update than the reference's must have a longer schedule."""
    count = min(len(job), len(reference))
    paces = _pace(job[:count]), _pace(reference[:count])
    if not paces[0] > paces[1] > 0:
        return None
    how = f"takes {number(paces[0] / paces[1])} steps for each of the reference's"
    index = next(now.update for then, now in pairwise(job) if now.scheduler_steps > then.scheduler_steps)
    theirs, ours = (next((s.turns for s in side if s.turns is not None), None) for side in (job, reference))
    if theirs is None or ours is None:
        advice = "Check that its lengths or its patience allow for that, or step it once for each update."
        return Rates(index, f"The job's scheduler {how}, and what that does later cannot be foreseen. {advice}")
    for turn in (turn for turn in theirs if turn in ours):
        due = turn * paces[1] / paces[0]  # where the reference's should turn
        if all(abs(due - own) > _ROUNDED_LENGTH * own + 1 for own in ours):
            fact = f"The schedule turns at its step {turn} on both sides, and the job gets there sooner."
            return Rates(index, f"{fact} So far the learning rates agree.", _schedule_ahead(how))
    return None


def _so_far(job: Side, reference: Side, is_chosen: bool) -> Rates:
    pairs = [
        (index, name, rate, ours.rates[name])
        for index, (theirs, ours) in enumerate(zip(job.updates, reference.updates, strict=False))
        for name, rate in theirs.rates.items()
        if name in ours.rates
    ]
    if not (unequal := [pair for pair in pairs if not _is_close(pair[2], pair[3])]):
        return Rates()
    ratio, paces = job.world_size / reference.world_size, (_pace(job.of_optimizer(0)), _pace(reference.of_optimizer(0)))
    bases = job.updates[0].first.base_rate, reference.updates[0].first.base_rate
    is_unscaled = bases[0] is not None and bases[0] == bases[1]  # then one factor is that of a shorter warm-up
    if paces[0] == paces[1] and not is_unscaled and (factor := _scaling(pairs, ratio, is_chosen)):
        return Rates(note=f"The job's learning rate is {factor:.3g} times the reference's, which adopted it.")
    if paces[0] != paces[1] and _keeps_pace(pairs, *bases):
        return Rates(note="The job's scheduler takes more steps of a longer schedule. The reference adopted its rates.")
    index, _, rate, own = unequal[0]
    fact = f"At update {index}, the learning rate is {rate:.6g}, and the reference's is {own:.6g}."
    if paces[0] > paces[1] > 0:
        return Rates(
            index, fact, _schedule_ahead(f"takes {number(paces[0] / paces[1])} steps for each of the reference's")
        )
    if ratio > 1 and ratio.is_integer() and not paces[0] and is_chosen and _runs_ahead(pairs, int(ratio)):
        return Rates(index, fact, _schedule_ahead(f"runs {ratio:g} times as fast as the reference's"))
    if is_chosen or ratio == 1:
        return Rates(index, fact, Pattern(None))
    return Rates(
        index,
        f"{fact} The script derives its rates from the world size, which is right if it counts samples. The gradients "
        f"agree. {SAME_BATCH}, so that it derives the same.",
    )


def _scaling(pairs: _Pairs, ratio: float, is_chosen: bool) -> float | None:
    """The one factor between the rates from the start, if the world size can be its reason."""
    factor = next((rate / own for _, _, rate, own in pairs if own and not _is_close(rate, own)), None)
    if factor is None or ratio == 1:
        return None
    if is_chosen and not any(_is_close(factor, ratio**power) for power in (1, 0.5, -1, -0.5)):
        return None
    scaled = {name for _, name, rate, own in pairs if not _is_close(rate, own)}  # a group may be left out
    return factor if all(_is_close(rate, factor * own) or name not in scaled for _, name, rate, own in pairs) else None


def _keeps_pace(pairs: _Pairs, base: float | None, reference_base: float | None) -> bool:
    """With Accelerate it is right to step a schedule N times, if that is N times as long."""
    factor = base / reference_base if base and reference_base else 1.0
    starts = {name: rate for _, name, rate, _ in reversed(pairs)}
    return all(
        abs(rate - factor * own) <= _ROUNDED_LENGTH * abs(rate - starts[name]) + 1e-6 * rate
        for _, name, rate, own in pairs
    )


def _schedule_ahead(how: str) -> Pattern:
    return Pattern(
        "schedule_ahead",
        f"The job's schedule {how}.",
        "Step the scheduler once for each update. Accelerate steps a prepared scheduler once for each process: pass "
        "step_scheduler_with_optimizer=False, or multiply the schedule's lengths by accelerator.num_processes.",
    )


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6)


def _runs_ahead(pairs: _Pairs, ratio: int) -> bool:
    ours = {(at, name): own for at, name, _, own in pairs}
    ahead = [(rate, ours[at * ratio, name]) for at, name, rate, _ in pairs if at and (at * ratio, name) in ours]
    return bool(ahead) and all(_is_close(*pair) for pair in ahead)


def _pace(steps: Sequence[OptimizerStep]) -> float:
    """The scheduler's steps for each update."""
    return (steps[-1].scheduler_steps - steps[0].scheduler_steps) / (len(steps) - 1) if steps[1:] else 0.0
