"""Verdicts on written sketches. A script has the parameters a, b and c, and steps with plain SGD."""

import math
from dataclasses import replace

import numpy
import pytest

from ddp_lab.analysis.verify.sides import side_of
from ddp_lab.analysis.verify.verdict import judge
from ddp_lab.core.runs.sketches import PROJECTIONS, OptimizerStep, Shard, encode

VALUES = dict(zip("abc", numpy.random.default_rng(0).normal(size=(3, PROJECTIONS)), strict=True))
BF16 = 2.0**-7


def side(ranks=1, updates=5, factors=None, since=0, new_weights=1.0, pace=0, turns=None, eps=1e-7):
    """From the update `since` on, the gradients are multiplied by `factors`, and the new weights by `new_weights`."""
    steps, weights = [], dict(VALUES)
    for update in range(updates):
        shards = []
        for name, value in VALUES.items():
            gradient = value * ((factors or {}).get(name, 1) if update >= since else 1)
            before = weights[name]
            weights[name] = (before - 0.01 * gradient) * (new_weights if update >= since else 1)
            sketches = [("", encode(each)) for each in (before, gradient, weights[name])]
            shards.append(Shard(name, [1000], 1e-7, *sketches, rate=0.01))
        schedule = {"scheduler_steps": pace * update, "turns": turns if update == 1 else None}
        steps.append(OptimizerStep(update, shards, eps=eps, backwards=1, rows=[update], **schedule))
    return side_of([steps] * ranks)


def outcome(job, reference, control=None):
    verdict = judge(job, reference, [control or reference])
    return verdict.obstacle or (verdict.finding and (verdict.finding.cause, verdict.finding.pattern))


def test_sides_that_agree_pass_and_others_do_not():
    assert outcome(side(2), side()) is None
    assert outcome(side(2, factors={"b": 1.1}), side()) == ("gradient", "some_parameters")
    assert outcome(side(2, factors={"b": math.nan}, since=2), side())[0] == "gradient"


@pytest.mark.parametrize("is_job_too", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        {"factors": {"a": math.nan}, "since": 1},
        {"new_weights": math.nan},
        {"new_weights": math.inf, "since": 4},
    ],
)
def test_a_reference_that_is_not_finite_gives_no_verdict(broken, is_job_too):
    assert "are not finite" in outcome(side(2, **broken if is_job_too else {}), side(**broken))


@pytest.mark.parametrize("counts", [(5, 3, 3), (3, 5, 5), (5, 5, 2)])
def test_unequal_numbers_of_updates_give_no_verdict(counts):
    job, reference, control = counts
    assert f"The job made {job} updates" in outcome(side(2, job), side(1, reference), side(1, control))


def test_a_rank_that_makes_fewer_updates_gives_no_verdict():
    job = side_of([side(updates=5).ranks[0], side(updates=3).ranks[0]])
    assert "only 3 in every run and on every rank" in outcome(job, side(updates=3))


def test_a_fault_stands_though_the_sides_make_unequal_numbers_of_updates():
    assert outcome(side(2, factors=dict.fromkeys("abc", 2)), side(updates=3)) == ("gradient", "scaled_by_world_size")


@pytest.mark.parametrize(("micro_batches", "is_fault"), [(1, False), (2, True)])
def test_one_divisor_on_both_sides_excuses_a_factor_only_if_the_references_batch_is_larger(micro_batches, is_fault):
    job, reference = side(2, factors=dict.fromkeys("abc", 0.5)), side()
    for rank, steps in enumerate(job.updates[0].steps):
        steps[0] = replace(steps[0], rows=list(range(4 * rank, 4 * rank + 4)), divisors=[{"mean": 4}])
    first = reference.updates[0].first
    first.rows, first.backwards, first.divisors = list(range(8)), micro_batches, [{"mean": 4}] * micro_batches
    found = outcome(job, reference)
    assert found == ("gradient", "scaled_by_world_size") if is_fault else "a rank's batch size" in found


def test_a_parameter_that_drowns_in_noise_gives_no_verdict_unless_it_agrees_closely():
    control = side(factors={"b": 2})
    assert "in the gradients of b:" in outcome(side(2, factors={"b": 2}), side(), control)
    assert outcome(side(2), side(), control) is None


def test_a_gradient_that_is_zero_but_for_rounding_is_no_obstacle():
    sides = (side(ranks, factors={"b": noise}, eps=BF16) for ranks, noise in ((2, 0.015), (1, -0.012), (1, 0.02)))
    assert outcome(*sides) is None


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([30, 31, 60, 61], ("learning_rate", "schedule_ahead")),
        ([60, 61, 120, 121], None),  # twice as long, on purpose
        ([], None),
    ],
)
def test_a_schedule_that_is_stepped_twice_is_judged_by_its_coming_turns(turns, expected):
    assert outcome(side(2, pace=2, turns=turns), side(pace=1, turns=turns and [30, 31, 60, 61])) == expected


def test_a_schedule_that_is_stepped_twice_and_cannot_run_ahead_gives_no_verdict():
    assert "cannot be foreseen" in outcome(side(2, pace=2), side(pace=1))
