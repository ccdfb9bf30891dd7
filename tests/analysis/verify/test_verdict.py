"""Verdicts on written sketches. A script has the parameters a, b and c, and steps with plain SGD."""

import math
from dataclasses import replace

import numpy
import pytest

from ddp_lab.analysis.verify.sides import side_of
from ddp_lab.analysis.verify.verdict import judge
from ddp_lab.core.runs.sketches import PROJECTIONS, OptimizerStep, Pass, Shard, encode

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


HALVED, MIXED = dict.fromkeys("abc", 0.5), {"a": 0.5, "b": 0.7, "c": 0.9}


@pytest.mark.parametrize(
    ("factors", "theirs", "ours", "micro_batches", "is_fault"),
    [
        (HALVED, [4], [4], 1, False),
        (MIXED, [4], [4], 1, False),  # as with a penalty on the weights, or clipping
        (HALVED, [8], [4], 1, False),  # the batch size times the world size
        (HALVED, [4], [4], 2, True),  # the reference's micro-batch is a rank's
        (HALVED, [4], [8], 1, True),  # the batch's own length
        (HALVED, [24, 21], [24, 21], 1, True),  # the tokens of all ranks
        (HALVED, [], [], 1, True),  # a mean over the gathered batch
    ],
)
def test_only_a_fixed_batch_size_in_the_loss_excuses_a_difference(factors, theirs, ours, micro_batches, is_fault):
    """A rank has 4 rows, and the reference 8. `theirs` and `ours` are the constants of the first updates."""
    job, reference = side(2, 2, factors), side(1, 2)
    for rank, steps in enumerate(job.updates[0].steps):
        steps[0] = replace(steps[0], rows=list(range(4 * rank, 4 * rank + 4)), divisors=[{"mean": 8}])
    first = reference.updates[0].first
    first.rows, first.backwards, first.divisors = list(range(8)), micro_batches, [{"mean": 8}] * micro_batches
    for each, constants in ((job, theirs), (reference, ours)):
        for update in each.updates if constants else ():
            update.first.constants = [constants[update.first.update % len(constants)]]
    found = outcome(job, reference)
    assert found == ("gradient", "scaled_by_world_size") if is_fault else "a rank's batch size" in found


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_ranks_with_unequal_learning_rates_are_a_fault(odd_rank):
    ranks = [side().ranks[0], side().ranks[0]]
    ranks[odd_rank][2].shards[1].rate = 0.02
    finding = judge(side_of(ranks), side(), [side()]).finding
    assert (finding.cause, finding.step) == ("learning_rate", 2) and f"0.02 on rank {odd_rank}" in finding.message
    assert judge(side_of(ranks), side_of(ranks), [side_of(ranks)], is_chosen=True).finding is None


def with_other_rows(job, reference, hashes=(5, 6), draws=()):
    """A loader gave both sides the samples with these hashes, and yet the job's model got one more row."""
    for step in (*job.all_steps(), *reference.all_steps()):
        step.passes, step.draws = [Pass("Rows of 8", "train.py:1", 0)], list(draws)
        step.fed_by, step.samples = [step.passes[0].key], {step.passes[0].key: list(enumerate(hashes))}
    job.updates[0].first.rows.append(9)
    return job, reference


def test_the_batch_is_called_the_same_only_if_the_model_got_the_same_rows():
    job, reference = side(2, factors=MIXED), side()
    assert "the batch and the learning rate are the same" in judge(job, reference, [reference]).finding.evidence[0]
    assert "other rows go into the model" in judge(*with_other_rows(job, reference), [reference]).finding.evidence[0]


def test_rows_that_are_mixed_at_random_give_no_verdict_though_the_draws_are_alike():
    assert "at train.py:7," in outcome(*with_other_rows(side(2, factors=MIXED), side(), draws=[("train.py:7", 1)]))


def test_samples_that_all_hash_alike_do_not_prove_the_batches_the_same():
    assert "had other batches" in outcome(*with_other_rows(side(2, factors=MIXED), side(), hashes=(0, 0)))


@pytest.mark.parametrize("factors", [HALVED, MIXED])
def test_a_draw_on_one_side_excuses_no_factor_of_the_world_size(factors):
    job = side(2, factors=factors)
    job.updates[0].first.draws = [("train.py:7", 1)]
    found = outcome(job, side())
    assert found == ("gradient", "scaled_by_world_size") if factors is HALVED else "at train.py:7," in found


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
