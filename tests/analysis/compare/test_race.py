"""repeat=auto's rule, on seeded noise and on folders whose figures are chosen."""

import json
import math
import random
from types import SimpleNamespace

import pytest
from scipy import stats

from ddp_lab.analysis.compare.intervals import change, paired_change
from ddp_lab.analysis.compare.race import pairs_among, race
from ddp_lab.analysis.metrics import Metric
from ddp_lab.cli.rounds import further_rounds, in_turn
from harness import call
from made_up_runs import NO_STEPS, write_run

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
        ({1: [100] * 8, 2: [*[30] * 7, None], 3: [50] * 8}, ["better"] * 2, "rounds); bucket_cap_mb=2 failed."),
        ({1: [100] * 3, 2: [50, 50, None]}, ["inconclusive"], "No verdict: bucket_cap_mb=2 failed, which leaves only"),
        ({1: [9, 9, None], 2: [100] * 8, 3: [50] * 8}, ["baseline", "better"], "than bucket_cap_mb=2 (95%"),
        (
            {1: [100] * 8, 2: [50] * 8, 3: [46, 56] * 4},
            ["better"] * 2,
            "Undecided after 8 rounds: bucket_cap_mb=2 leads, with 50.0% less time per sample than bucket_cap_mb=1",
        ),
        ({1: [100] * 8, 2: [103, 106] * 4}, ["inconclusive"], "Undecided after 8 rounds: bucket_cap_mb=2 has 4."),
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


def write_turn(sweep, cap, number, time=100, started=0, **details):
    job = {"bucket_cap_mb": cap, "repeat": number, "origin": {"paired": True, "sweep_started": started}}
    return write_run(sweep / str(len(list(sweep.iterdir()))), time, job=job, **details)


def rounds_after(sweep, folders):
    budget, display = SimpleNamespace(repeat_max_rounds=30, repeat_max_s=math.inf), SimpleNamespace(line=print)
    return further_rounds(sweep, folders, budget, 0, display)


def answer_of(sweep):
    return call("compare", sweep)[1].splitlines()[-1]


def test_a_setting_that_is_added_later_is_paired_only_with_new_runs(tmp_path):
    old = [write_turn(tmp_path, 1, number, 100 + number) for number in range(8)]
    new = [write_turn(tmp_path, 2, number, 200 + number, started=1) for number in range(8)]
    record = json.loads(call("compare", tmp_path, "--format", "json")[1])
    assert record["groups"][1]["verdict"] == "inconclusive" and record["answer"].startswith("Undecided")
    for number, settings in rounds_after(tmp_path, [old[0], new[0]]):
        for index in settings if number > 7 else ():  # the others are finished
            write_turn(tmp_path, index + 1, number, 200, started=1)
    assert number == 12 and "are the same within" in answer_of(tmp_path)


def test_a_setting_without_steps_is_dropped_and_named(tmp_path):
    folders = [write_turn(tmp_path, 1, 0, metrics=NO_STEPS), write_turn(tmp_path, 2, 0), write_turn(tmp_path, 3, 0)]
    assert next(rounds_after(tmp_path, folders)) == (1, [2, 1])
    assert answer_of(tmp_path).endswith("; bucket_cap_mb=1 measured no step.")


def test_trials_of_one_setting_count_and_run_again_as_one(tmp_path):
    folders = [write_turn(tmp_path, cap, 0, time) for cap, time in ((1, 50), (1, 200), (2, 100))]
    assert next(rounds_after(tmp_path, folders)) == (1, [2, 1])
    record = json.loads(call("compare", tmp_path, "--format", "json")[1])
    assert record["groups"][1]["change_percent"] == pytest.approx(0, abs=1e-6)


def test_an_edit_stops_the_sweep_with_the_reason(tmp_path):
    def write_round(number, digest):
        return [write_turn(tmp_path, cap, number, env={"code": {"modules": {"model": digest}}}) for cap in (1, 2)]

    rounds = rounds_after(tmp_path, write_round(0, "a"))
    write_round(next(rounds)[0], "b")
    assert next(rounds, None) is None
    assert answer_of(tmp_path) == "Undecided: model changed during the sweep. Start a new sweep."
