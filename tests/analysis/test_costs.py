"""What `compare` and a sweeper judge by default: all of the measured time, for each unit of work."""

import json
import shutil

import pytest

import ddp_lab
from ddp_lab.analysis.compare.comparison import Question, compare
from ddp_lab.analysis.compare.tabulation import record
from ddp_lab.analysis.summary import summarise
from ddp_lab.cli.sweep import _job_return
from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES, call
from made_up_runs import NO_STEPS, around, write_run, write_steps


def write_group(sweep, name, times_ms, job=None, **work):
    """Five runs of one rank, whose steps take about `times_ms`."""
    for repeat, scale in enumerate(around(1)):
        path = write_run(sweep / f"{name}{repeat}", job={"label": name, **(job or {})})
        lines = [{"step": step, "step_time_ms": ms * scale, **work} for step, ms in enumerate(times_ms)]
        result = json.loads((path / "result.json").read_text()) | {"metrics": summarise(write_steps(path, [lines]))}
        (path / "result.json").write_text(json.dumps(result))
    return sweep


def judged(*folders, **flags):
    found = record(compare(Question(folders, **flags)), None)
    return {group["label"].split()[0]: group for group in found["groups"]}, found["notes"]


@pytest.mark.parametrize(
    ("work", "metric"),
    [
        ({}, "step_time_ms_mean"),
        ({"samples": 32}, "time_per_sample_ms"),
        ({"samples": 32, "tokens": 4096}, "time_per_token_us"),
    ],
)
def test_pauses_that_the_median_step_hides_fail_the_gate(tmp_path, work, metric):
    before = write_group(tmp_path / "before", "a", [50] * 8, **work)
    after = write_group(tmp_path / "after", "b", [50, 50, 50, 250] * 2, **work)
    code, output = call("compare", after, "--baseline", before, "--gate", 20)
    assert code == 1 and f"{metric} rose by 100.0%" in output and "global batch" not in output
    assert call("compare", after, "--baseline", before, "--gate", 20, "--metric", "step_time_ms_median")[0] == 0


def test_a_larger_batch_with_more_throughput_is_better_and_is_pointed_out(tmp_path):
    write_group(tmp_path, "a", [16] * 4, samples=16)
    groups, notes = judged(write_group(tmp_path, "b", [32] * 4, samples=128))
    assert (groups["b"]["verdict"], groups["b"]["change_percent"]) == ("better", pytest.approx(-75))
    assert notes == [
        "b: the global batch differs, with 128 samples against the baseline's 16, so a step is not the same work."
    ]
    returned = [_job_return([], RunFolder(tmp_path / f"{name}0").read_result()).return_value for name in "ab"]
    assert returned == pytest.approx([1, 0.25])


def test_each_pair_is_judged_in_the_finest_unit_that_both_sides_count(tmp_path):
    write_group(tmp_path / "runs", "a", [10], samples=8, tokens=1000)
    write_group(tmp_path / "runs", "b", [15], samples=8, tokens=2000)
    write_group(tmp_path / "runs", "c", [20])
    groups, notes = judged(tmp_path / "runs")
    assert [(groups[name]["metric"], round(groups[name]["change_percent"])) for name in "bc"] == [
        ("time_per_token_us", -25),
        ("step_time_ms_mean", 100),
    ]
    assert list(groups["a"]["metrics"]) == ["time_per_token_us", "step_time_ms_mean"]
    assert notes == ["c: judged by step_time_ms_mean, since only one side has time_per_token_us."]
    for form in ("table", "csv", "markdown"):
        assert call("compare", tmp_path / "runs", "--gate", 5, "--format", form)[0] == 1
    assert call("report", tmp_path / "runs")[0] == 0


def test_one_gate_judges_training_and_collectives_each_by_its_own(tmp_path):
    for side, gbps in (("old", 10), ("new", 8)):
        write_group(tmp_path / side, "training", [10], samples=8)
        for repeat, rate in enumerate(around(gbps)):
            write_run(tmp_path / side / str(repeat), job={"seed": 1}, metrics=NO_STEPS | {"busbw_gbps_mean": rate})
    entries = compare(Question([tmp_path / "new"], baseline=[tmp_path / "old"])).entries
    verdicts = {entry.judgements[0].metric.name: entry.judgements[0].verdict for entry in entries if entry.baseline}
    assert verdicts == {"busbw_gbps_mean": "worse", "time_per_sample_ms": "same"}


def test_a_released_run_is_a_baseline_for_the_time_per_sample(tmp_path):
    old = shutil.copytree(FIXTURES / "format_1" / "drill", tmp_path / "old")
    rate = RunFolder(old).read_result().metrics["samples_per_s"]
    new = write_run(tmp_path / "new", metrics={"samples_per_s": rate / 2})
    judgement = compare(Question([new], baseline=[old])).entries[1].judgements[0]
    assert (judgement.metric.name, judgement.change.percent) == ("time_per_sample_ms", pytest.approx(100))
    assert ddp_lab.load_runs(old).runs.time_per_sample_ms[0] == pytest.approx(1e3 / rate)


def test_time_that_is_spent_on_compiling_is_pointed_out(tmp_path):
    assert "measured steps compiled" in call("compare", write_run(tmp_path / "run", metrics={"compiling_steps": 3}))[1]
