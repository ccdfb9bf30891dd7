import itertools
import random
import shutil

import pytest

from ddp_lab.analysis.diagnosis.rules import diagnose
from ddp_lab.analysis.runs import read_runs
from ddp_lab.cli.display import Display
from ddp_lab.cli.sweep_summary import _scorecard
from ddp_lab.core.runs.evidence import read_evidence
from ddp_lab.core.runs.folder import RunFolder
from harness import ROOT, SPECIMENS, TINY_REDUCER, call


@pytest.fixture(scope="module")
def drill(module_lab):
    return module_lab("experiment=fault_drill", "hang_timeout_s=3", "fault.rank=2", "fault.step=3", "-m")


def test_every_fault_is_caught_on_its_rank_and_step(drill):
    results = {job.result["drill"]["fault"]: job.result for job in drill.passed().jobs}
    assert {*results, "none", "fast_path"} >= {path.stem for path in ROOT.glob("conf/fault/*.yaml")}
    for fault, result in results.items():
        first = result["findings"][0]
        assert result["drill"]["caught"] and result["drill"]["seconds_to_verdict"] >= 0
        assert first["ranks"] == ([1, 2] if fault == "duplicate_data" else [2]), fault
        assert first["step"] == 3 or first["kind"] == "straggler", fault
        assert ("memory" in first["message"]) == (fault == "oom")
    assert "14 of 14 faults caught." in drill.output


def test_the_scorecard_has_no_empty_column_and_shows_what_else_was_swept(drill, capsys):
    runs = read_runs([drill.path])[0]
    for run, strategy in zip(runs, itertools.cycle(("ddp", "fsdp"))):
        run.result.drill["right_rank"], run.config["strategy"] = None, strategy
    _scorecard(Display(), runs)
    shown = capsys.readouterr().out
    assert "right rank" in drill.output and "right rank" not in shown and "seconds to verdict" in shown
    assert "\nfsdp " in shown and "\nddp " not in drill.output


def test_the_diagnosis_needs_nothing_of_the_fault_or_the_supervisor(drill, tmp_path):
    for job in drill.jobs:
        copy = shutil.copytree(job.path, tmp_path / job.path.name)
        for path in (*copy.glob("fault_*"), *copy.glob("findings.jsonl"), copy / "result.json", copy / "job.json"):
            path.unlink()
        code, output = call("diagnose", copy)
        first = job.result["findings"][0]
        assert first["message"] in output.splitlines()[0] and code == (first["severity"] == "error")


def test_torn_and_missing_files_never_crash_the_diagnosis_or_blame_the_innocent(drill, tmp_path):
    dice = random.Random(0)
    for number in range(120):
        job = dice.choice(drill.jobs)
        copy = shutil.copytree(job.path, tmp_path / str(number), ignore=shutil.ignore_patterns(".hydra"))
        for path in dice.sample(sorted(path for path in copy.rglob("*") if path.is_file()), dice.randint(1, 12)):
            data = path.read_bytes()
            cut = dice.randrange(len(data) + 1)
            path.write_bytes(dice.choice([data[:cut], data[:cut] + bytes(50) + data[cut + 50 :], b"[1]\n{}\n"]))
            if dice.random() < 0.3:
                path.unlink()
        assert all(set(finding.ranks) <= {0, 1, 2, 3} for finding in diagnose(read_evidence(RunFolder(copy))))
    for job in drill.jobs:
        copy = shutil.copytree(job.path, tmp_path / f"without{job.path.name}")
        for path in (*copy.glob("journal/rank0.*"), *copy.glob("*_rank0.*")):
            path.unlink()
        assert all(0 not in finding.ranks for finding in diagnose(read_evidence(RunFolder(copy))))
        assert "the journal of rank 0 is missing" in call("diagnose", copy)[1]


@pytest.mark.parametrize(
    "overrides",
    [
        "fault=nan precision=fp16_mixed",
        "fault=skip_backward grad_accum=2 fault.rank=0",
        "fault=kill world_size=1 fault.rank=0 fault.step=0",
        "fault=stall hang_timeout_s=2 fault.step=0",
        "fault=corrupt_weights fault.step=7",
        "fault=wrong_shape world_size=3 launcher=torchrun",
    ],
)
def test_faults_strike_any_training_workload(lab, overrides):
    assert lab(*TINY_REDUCER, *overrides.split()).passed().result["drill"]["caught"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("fault=kill fault.expect=stall", "did not find stall"),
        ("fault=slow fault.delay_ms=50 fault.expect_cause=input", "did not find straggler"),
        ("fault=slow fault.delay_ms=0.001", "did not find straggler"),
        ("fault=kill fault.step=5 workload.flaw=exception", "never fired"),
    ],
)
def test_a_drill_can_fail(lab, overrides, expected):
    outcome = lab(*SPECIMENS, "workload=specimen", "steps=5", *overrides.split())
    assert (outcome.code, outcome.result["status"], outcome.result["drill"]["caught"]) == (1, "failed", False)
    assert expected in outcome.result["error"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("fault=kill fault.rank=2", "fault.rank=2 does not exist"),
        ("fault=kill fault.step=8", "fault.step=8 is never reached"),
        ("fault=wrong_shape world_size=1 fault.rank=0", "shows only between ranks"),
        ("fault=stall hang_timeout_s=null", "would not end"),
        ("fault.rank=1", "This fault has no keys"),
    ],
)
def test_a_fault_that_could_not_fire_is_refused(lab, overrides, expected):
    outcome = lab(*overrides.split())
    assert outcome.code == 2 and expected in outcome.output
