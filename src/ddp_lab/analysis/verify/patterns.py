"""What a difference in the gradients looks like, and the cure that goes with that."""

import math
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ddp_lab.analysis.verify.differences import Difference, norm
from ddp_lab.analysis.verify.sides import Update
from ddp_lab.core.phrases import name_some, number
from ddp_lab.core.runs.sketches import PROJECTIONS

SAME_BATCH = "Give reference.args that make the reference take the whole global batch"
_CLEARLY_LESS = 0.2


class Pattern(NamedTuple):
    name: str | None
    fact: str = ""
    advice: str = ""


def of_gradients(difference: Difference, job: Update, reference: Update) -> Pattern:
    sizes = len(job.steps), len(reference.steps)
    return (
        _never_updated(difference, job)
        or _scaled_by_world_size(difference, *sizes)
        or unequal_terms(job, reference)
        or _common_factor(difference)
        or _some_parameters(difference)
        or _factor_of_each_shard(difference, job)
        or Pattern(None)
    )


def never_updated(names: Sequence[str], why: str) -> Pattern:
    return Pattern(
        "never_updated",
        f"The job does not update {name_some(names)}: {why}.",
        "Create the optimizer after the model is wrapped, sharded and tied, from the parameters that it has then. "
        "Check that no collective or detach() cuts them off from the loss.",
    )


def _never_updated(difference: Difference, job: Update) -> Pattern | None:
    lost = [name for name in difference.names if not difference.job[name].any() and name in difference.weighty]
    if not lost:
        return None
    return never_updated(lost, "no gradient arrives" if lost[0] in job.trained else "no optimizer holds them")


def _scaled_by_world_size(difference: Difference, world_size: int, reference_size: int) -> Pattern | None:
    for ratio in dict.fromkeys((world_size / reference_size, world_size)):
        if ratio != 1 and difference.is_explained_by(ratio, difference.weighty):
            return Pattern(
                "scaled_by_world_size",
                f"Every gradient is {ratio:g} times too large.",
                "Divide summed gradients by the world size, or reduce with ReduceOp.AVG. If the loss is already a "
                "mean on each rank, do not multiply it by the world size. Trainer does that if the model's forward "
                "takes **kwargs and ignores num_items_in_batch: then set model.accepts_loss_kwargs = False.",
            )
        if ratio != 1 and difference.is_explained_by(1 / ratio, difference.weighty):
            return Pattern(
                "scaled_by_world_size",
                f"Every gradient is {ratio:g} times too small.",
                "DDP and FSDP already average the gradients, so do not divide by the world size again. A loss that is "
                "a sum, or is computed over gathered tensors, must be multiplied by the world size.",
            )
    return None


def unequal_terms(job: Update, reference: Update) -> Pattern | None:
    """The ranks divide by numbers that differ, and that add up to what the reference divides by."""
    theirs, ours = divisors_of(job), divisors_of(reference)
    for place, counts in theirs.items():
        if len({count for own in counts for count in own}) < 2:
            continue
        # Accumulation may divide each micro-batch by the count of them all.
        totals = [sum(own[0] for own in counts), sum(map(sum, counts))]
        expected = [total for each in ours.values() for total in (sum(own[0] for own in each), sum(map(sum, each)))]
        if any(math.isclose(total, other, rel_tol=1e-2) for total in totals for other in expected):
            listed = name_some([f"{count:g}" for own in counts for count in dict.fromkeys(own)], most=8)
            if counts != ours.get(place):
                return Pattern(
                    "unequal_terms",
                    f"The loss is a mean over unequal numbers of terms ({listed}), and the means are weighted equally.",
                    "Sum the loss, divide it by the count of all ranks and micro-batches together, and multiply it by "
                    "the world size. In Trainer, set average_tokens_across_devices=True.",
                )
    return None


def divisors_of(update: Update) -> dict[str, list[list[float]]]:
    """By place in the loss's graph, rank and backward pass."""
    ranks = [[divisors for step in steps for divisors in step.divisors] for steps in update.steps]
    places = [place for place in (ranks[0] or [{}])[0] if all(own and place in own[0] for own in ranks)]
    return {place: [[each[place] for each in own if place in each] for own in ranks] for place in places}


def _common_factor(difference: Difference) -> Pattern | None:
    factor = _factor(difference, difference.weighty)
    if factor is None or len(difference.weighty) > 2 * len(difference.names):
        return None
    return _scaled(f"Every gradient is {number(factor)} times the reference's.")


def _factor_of_each_shard(difference: Difference, job: Update) -> Pattern | None:
    """Whether the reference's gradients are the job's, once each rank's shards are scaled back by one number."""
    parts = {name: job.parts(name, "gradient") for name in difference.weighty}
    ranks = sorted({rank for own in parts.values() for rank in own})
    if not 1 < len(ranks) <= len(parts) * PROJECTIONS / 4 or not math.isfinite(max(difference.errors.values())):
        return None
    nothing = numpy.zeros(PROJECTIONS)
    got = numpy.array([[own.get(rank, nothing) for rank in ranks] for own in parts.values()]).transpose(0, 2, 1)
    expected = numpy.array([difference.reference[name][0] for name in parts])  # [parameter, projection]
    inverses = numpy.linalg.lstsq(got.reshape(-1, len(ranks)), expected.flatten())[0]
    rests = zip(parts, got @ inverses - expected, strict=True)
    if not inverses.all() or any(
        norm(rest) > difference.limits[name] * difference.scales[name] for name, rest in rests
    ):
        return None
    factors = name_some([number(1 / float(inverse)) for inverse in inverses], most=8)
    return _scaled(f"On each rank, all shards of the gradients are off by one factor ({factors}).")


def _scaled(fact: str) -> Pattern:
    return Pattern(
        "common_factor",
        fact,
        "Look for a number that the gradients are scaled by and that each rank computes from its own part: the norm "
        "for clipping, a count of tokens, or a loss scale. Reduce it over all ranks, and clip after the reduction.",
    )


def _factor(difference: Difference, names: Sequence[str]) -> float | None:
    """The one that turns the reference's gradients of these parameters into the job's, if there is one."""
    pairs = [(difference.job[name][0], difference.reference[name][0]) for name in names]
    factors = [
        float(numpy.dot(got, expected) / numpy.dot(expected, expected)) for got, expected in pairs if norm(expected)
    ]
    factor = statistics.median(factors) if factors else 0.0
    return factor if factor and math.isfinite(factor) and difference.is_explained_by(factor, names) else None


def _some_parameters(difference: Difference) -> Pattern | None:
    names = difference.names
    least = _CLEARLY_LESS * statistics.median(difference.errors[name] for name in names)
    agreeing = [name for name in difference.weighty if name not in names]
    if not agreeing or statistics.median(difference.errors[name] for name in agreeing) > least:
        return None
    module = os.path.commonpath([name.replace(".", "/").rpartition("/")[0] for name in names]).replace("/", ".")
    factor = _factor(difference, names)
    return Pattern(
        "some_parameters",
        f"Only {name_some(names)} differ{'s' * (len(names) == 1)}"
        + (f", in the module {module}" if module else "")
        + (f", by the factor {number(factor)}." if factor else "."),
        "Check that these parameters' gradients are reduced as the others' are, and that each collective between them "
        "and the loss carries a gradient, as those of torch.distributed.nn do.",
    )
