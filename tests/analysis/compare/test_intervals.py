import math
import random

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ddp_lab.analysis.compare.intervals import change, typical
from ddp_lab.analysis.compare.losses import agreement
from ddp_lab.analysis.metrics import direction

TRIALS = 2000
times = st.lists(st.integers(100, 10_000).map(float), min_size=2, max_size=8, unique=True)
NOISES = {
    "normal": lambda dice: dice.gauss(0, 1),
    "skewed": lambda dice: dice.expovariate(1) - 1,
    "outliers": lambda dice: dice.gauss(0, 0.5) + 4 * (dice.random() < 0.05),
}


def draw(dice, mean, variation, noise="normal", repeats=5):
    return [mean * (1 + variation * NOISES[noise](dice)) for _ in range(repeats)]


@given(times, times, st.integers(1, 20))
def test_the_interval_holds_welchs_and_is_no_wider_than_the_smaller_side_needs(before, after, comparisons):
    test = stats.ttest_ind(numpy.log(after), numpy.log(before), equal_var=False)
    welch = test.confidence_interval(1 - 0.05 / comparisons)
    quantile = stats.t(min(len(before), len(after)) - 1).isf(0.025 / comparisons)
    widest = (welch.high - welch.low) / 2 * quantile / stats.t(test.df).isf(0.025 / comparisons)
    moved = change(before, after, comparisons)
    low, _ = moved.interval
    assert 100 * math.expm1(moved.difference - widest) - 1e-6 <= low <= 100 * math.expm1(welch.low) + 1e-6
    assert moved.percent == pytest.approx(100 * (typical(after) / typical(before) - 1), abs=1e-6)


@pytest.mark.parametrize("noise_ratio", [0.1, 1, 3, 10])
@pytest.mark.parametrize(
    ("baseline", "repeats", "groups"), [(2, 2, 1), (5, 5, 1), (10, 2, 1), (2, 10, 1), (30, 3, 1), (20, 2, 5)]
)
def test_all_intervals_hold_together_for_any_counts_and_unequal_noise(baseline, repeats, groups, noise_ratio):
    dice, trials, held = numpy.random.default_rng(5), 2 * TRIALS, 0
    for _ in range(trials):
        before = dice.lognormal(0, 0.02, baseline).tolist()
        others = dice.lognormal(math.log(1.2), 0.02 * noise_ratio, (groups, repeats)).tolist()
        held += all(low <= 20 <= high for low, high in (change(before, after, groups).interval for after in others))
    assert held >= stats.binom(trials, 0.95).ppf(0.001)


@given(times, times)
def test_the_gate_never_contradicts_the_verdict(before, after):
    moved = change(before, after)
    for better in ("lower", "higher"):
        verdict, regressed = moved.verdict(better, 5), moved.regressed(better, 5)
        assert regressed is not True or verdict == "worse"
        assert verdict not in ("same", "better") or regressed is False


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("variation", "repeats"), [(0.01, 5), (0.05, 5), (0.05, 3), (0.05, 2), (0.1, 5)])
def test_a_config_against_itself_rarely_differs(noise, variation, repeats):
    dice = random.Random(0)
    sides = ([draw(dice, 100, variation, noise, repeats) for _ in "ab"] for _ in range(TRIALS))
    assert sum(change(*pair).verdict("lower", 5) in ("better", "worse") for pair in sides) <= 0.05 * TRIALS


@pytest.mark.parametrize("noise", NOISES)
def test_a_slowdown_of_a_fifth_is_called_worse(noise):
    dice = random.Random(1)
    changes = [change(draw(dice, 100, 0.05, noise), draw(dice, 120, 0.05, noise)) for _ in range(TRIALS)]
    assert sum(moved.verdict("lower", 5) == "worse" for moved in changes) >= 0.9 * TRIALS
    assert not any(moved.regressed("lower", 5) is False for moved in changes)


def test_many_comparisons_together_raise_no_more_alarms_than_one():
    dice, alarms = random.Random(2), {1: 0, 20: 0}
    for _ in range(400):
        baseline, *others = (draw(dice, 100, 0.08) for _ in range(21))
        for allowed in alarms:
            alarms[allowed] += any(
                change(baseline, x, allowed).verdict("lower", 5) in ("better", "worse") for x in others
            )
    assert alarms[20] <= 0.05 * 400 < alarms[1] / 4


def test_the_advised_repeats_mostly_decide():
    dice = random.Random(3)
    pilot = [100 * (1 + 0.05 * offset) for offset in (-1, 0, 1)]  # varies by 5%, and has not changed
    needed = change(pilot, pilot).repeats_to_exclude(5)
    changes = [change(*(draw(dice, 100, 0.05, repeats=needed) for _ in "ab")) for _ in range(500)]
    assert 0.7 < sum(moved.regressed("lower", 5) is False for moved in changes) / 500 < 0.9
    assert change(pilot, [1.0499 * value for value in pilot]).repeats_to_exclude(5) is None


@pytest.mark.parametrize(
    ("before", "after", "percent", "verdict"),
    [
        ([100], [300], 200, "inconclusive"),
        ([100, 101, 99], [300], 200, "inconclusive"),
        ([2, 2], [2, 2], 0, "same"),
        ([2, 2], [3, 3], 50, "worse"),
        ([0, 0], [0, 0], 0, "same"),
        ([-10, -10.1, -9.9], [-20, -20.1, -19.9], -100, "better"),
        ([100, 101, 99], [103.5, 104.5, 102.5], 3.5, "inconclusive"),  # real, but perhaps within the gate
    ],
)
def test_edge_cases(before, after, percent, verdict):
    moved = change(before, after)
    assert (moved.percent, moved.verdict("lower", 5)) == (pytest.approx(percent, abs=0.1), verdict)


def test_a_change_from_zero_has_no_percentage():
    assert change([0, 0], [1, 2]) is None


def test_a_metrics_name_gives_its_direction():
    expected = {
        "lower": ["step_time_ms_p95", "total_time_s", "memory_peak_mib", "loss_last", "fast_64kib_us", "wait_percent"],
        "higher": ["tokens_per_s", "speedup_64kib", "comm_hidden_percent", "busbw_gbps", "mfu_percent"],
        None: ["bucket_count", "comm_hidden_ms_median", "total_steps"],
    }
    expected["higher"] += ["tokens_per_ms", "link_gbit_s", "read_mib_s"]
    assert all(direction(name) == better for better, names in expected.items() for name in names)


def curves(*runs):
    return {step: list(values) for step, values in enumerate(zip(*runs, strict=True))}


@pytest.mark.parametrize(
    ("before", "after", "step"),
    [
        ([3, 2, 1], [3, 2.01, 1.005], None),
        ([3, 2, 1], [3, 2.05, 1], 1),
        ([3, 2, 1], [3, 2, math.nan], 2),
        ([3, math.nan], [3, math.nan], None),
        ([1, 0, -1], [1, 1e-7, -1], None),
        ([3, 2, 1], [3, 2, 1, 9], None),
    ],
)
def test_where_loss_curves_part(before, after, step):
    assert agreement(curves(before), curves(after), 1).parts_at_step == step


def test_a_job_that_is_not_deterministic_is_judged_against_its_own_noise():
    dice = random.Random(4)

    def noisy(shift=0.0):
        return curves(*([2 + shift * (step >= 700) + dice.gauss(0, 0.1) for step in range(1000)] for _ in range(5)))

    assert agreement(noisy(), noisy(), 1).agrees
    assert agreement(noisy(), noisy(0.8), 1).parts_at_step == 700
