"""repeat=auto's rule, on seeded noise and on folders whose figures are chosen."""

import json
import math
import random

import pytest
from scipy import stats

from ddp_lab.analysis.compare.intervals import change, paired_change
from ddp_lab.analysis.compare.race import pairs_among, race
from ddp_lab.analysis.metrics import Metric
from ddp_lab.cli.rounds import in_turn
from harness import call
from made_up_runs import write_run

NOISES = {  # each with a mean of 0, and a standard deviation of about 1
    "normal": lambda dice: dice.gauss(0, 1),
    "skewed": lambda dice: dice.expovariate(1) - 1,
    "outliers": lambda dice: dice.gauss(0, 0.5) + 4 * ((dice.random() < 0.05) - 0.05),
}
DRIFTS = {  # of the logarithm, from one run to the next
    "none": lambda dice: 0.0,
    "steady": lambda dice: 0.01,
    "wandering": lambda dice: dice.gauss(0, 0.03),
    "sudden": lambda dice: dice.choice((-0.3, 0.3)) * (dice.random() < 0.03),
}


def rounds_of(dice, costs, spreads, noise="normal", drift="none"):
    """Yields the values after each round, and takes the settings that run in the next."""
    values, level, running = {index: {} for index in range(len(costs))}, 0.0, range(len(costs))
    for number in range(30):
        for index in in_turn(sorted(running), number):
            level += DRIFTS[drift](dice)
            values[index][number] = costs[index] * math.exp(level + spreads[index] * NOISES[noise](dice))
        running = (yield values) or running


def raced(dice, costs, spread, **machine):
    rounds = rounds_of(dice, costs, [spread] * len(costs), **machine)
    values = next(rounds)
    while True:
        standing = race(values, Metric("time", "lower"), 5, pairs_among(len(costs)))
        if not standing.running or standing.rounds == 30:
            return standing, values
        rounds.send(standing.running)


def ever_misses(dice, interval_of, ratio, **machine):
    looks = (interval_of(*values.values()) for values in rounds_of(dice, [1, 1.1], [0.04, 0.04 * ratio], **machine))
    return any(ends and not ends[0] <= 10 <= ends[1] for ends in looks)


@pytest.mark.parametrize("ratio", [1, 3])
@pytest.mark.parametrize(
    ("noise", "drift"), [*zip(NOISES, ["none"] * 3, strict=True), *(("skewed", d) for d in DRIFTS if d != "none")]
)
def test_the_interval_holds_after_every_round_at_once(noise, drift, ratio):
    dice, trials = random.Random(1), 500
    misses = sum(
        ever_misses(dice, lambda *sides: paired_change(*sides).interval, ratio, noise=noise, drift=drift)
        for _ in range(trials)
    )
    assert misses <= stats.binom(trials, 0.05).ppf(0.95)


def test_the_interval_for_a_fixed_number_of_runs_would_not():
    def fixed(*sides):
        return change(*(list(side.values()) for side in sides)).interval

    dice = random.Random(1)
    assert sum(ever_misses(dice, fixed, 3) for _ in range(300)) > 0.15 * 300


@pytest.mark.parametrize("noise", NOISES)
def test_a_slowdown_of_a_tenth_is_found_and_none_is_made_up(noise):
    dice = random.Random(2)

    def share_lost(costs):
        return sum(bool(raced(dice, costs, 0.05, noise=noise, drift="wandering")[0].lost_to) for _ in range(200)) / 200

    assert share_lost([1, 1.1]) >= 0.9 and share_lost([1, 1]) <= 0.025


def test_losers_drop_out_and_the_fastest_is_told_from_the_second():
    dice = random.Random(3)
    for _ in range(30):
        standing, values = raced(dice, [1, 2, 0.6, 0.54], 0.03)
        assert standing.contenders == [3] and not standing.open_pairs
        assert len(values[1]) <= len(values[0]) <= len(values[2]) == len(values[3])
    assert len(values[1]) < len(values[3])


def test_a_large_gain_among_four_noisy_settings_takes_few_rounds():
    dice = random.Random(5)
    rounds = sorted(len(raced(dice, [3.7, 3.7, 1, 1], 0.15)[1][0]) for _ in range(50))
    assert rounds[25] <= 6 and rounds[-1] <= 9


def write_rounds(sweep, times, **details):
    """The machine gets slower by a tenth with each round."""
    dice = random.Random(4)
    for cap, own in times.items():
        for number, time in enumerate(own):
            job = {"bucket_cap_mb": cap, "repeat": number, "origin": {"overrides": [], "paired": True}}
            result = None if time else {"status": "failed"}
            took = (time or 1) * 1.1**number * dice.gauss(1, 0.003)
            write_run(sweep / f"{number}{list(times).index(cap)}", took, job=job, result=result, **details)
    (sweep / "multirun.yaml").touch()
    return sweep


@pytest.mark.parametrize(
    ("times", "verdicts", "words"),
    [
        (
            {1: [100] * 8, 2: [80] * 8},
            ["better"],
            "Use bucket_cap_mb=2: 20.0% less time per sample than bucket_cap_mb=1 (95%",
        ),
        (
            {1: [80] * 8, 2: [100] * 8},
            ["worse"],
            "Use bucket_cap_mb=1: 20.0% less time per sample than bucket_cap_mb=2",
        ),
        ({1: [100] * 8, 2: [101] * 8}, ["same"], "bucket_cap_mb=1 and bucket_cap_mb=2 are the same within 2.8% (95%"),
        ({1: [100] * 8, 2: [90, 110] * 4}, ["inconclusive"], "Undecided after 8 rounds: bucket_cap_mb=1 and"),
        ({1: [100] * 2, 2: [50] * 2}, ["inconclusive"], "cannot be told apart yet"),
        ({1: [100] * 8, 2: [90, 110] * 4, 3: [30] * 8}, ["lost", "better"], "Use bucket_cap_mb=3: 70."),
        (
            {1: [100] * 8, 2: [50] * 8, 3: [50.5] * 8},
            ["better"] * 2,
            "; bucket_cap_mb=2 and bucket_cap_mb=3 are the same",
        ),
        ({1: [100] * 8, 2: [*[30] * 7, None], 3: [50] * 8}, ["better"] * 2, "Use bucket_cap_mb=3: "),
    ],
)
def test_a_folder_gives_its_verdicts_and_one_sentence(tmp_path, times, verdicts, words):
    record = json.loads(call("compare", write_rounds(tmp_path, times), "--format", "json")[1])
    assert [group["verdict"] for group in record["groups"][1:]] == verdicts
    assert words in record["answer"] and call("compare", tmp_path)[1].splitlines()[-1] == record["answer"]


def test_rounds_of_two_sweeps_are_never_paired(tmp_path):
    before, after = (write_rounds(tmp_path / name, {1: [time] * 8}) for name, time in (("a", 100), ("b", 110)))
    record = json.loads(call("compare", after, "--baseline", before, "--format", "json")[1])
    assert (record["groups"][1]["verdict"], record["answer"]) == ("inconclusive", None)


def test_a_gate_takes_the_paired_interval(tmp_path):
    write_rounds(tmp_path, {1: [100] * 8, 2: [110] * 8})
    assert [call("compare", tmp_path, "--gate", gate)[0] for gate in (5, 15)] == [1, 0]
