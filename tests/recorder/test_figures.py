"""A watched script's loss, tokens, phases, own metrics and profile, and the words that `args.` fills in."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from measured_script import MEASURED, assert_figures

import ddp_lab
from harness import FIXTURES, WARM


@pytest.fixture(scope="module")
def run(module_lab):
    words = ("--v={v}", '{"a":{n},"b":{other}}', "${v}", "--own-profiler", "--compiled")
    overrides = ("+args.v=1.10", "args.n=1e-3", "profile=torch", "warmup_steps=2")
    return module_lab("watch", *WARM, *overrides, "--", MEASURED, *words).passed()


def test_each_style_of_update_has_its_own_loss_rate_tokens_and_phases(run):
    assert_figures(run, ranks=2)


def test_keys_fill_their_braces_as_typed_and_other_braces_stay(run):
    assert json.loads(run.said(1))["words"][:3] == ["--v=1.10", '{"a":1e-3,"b":{other}}', "${v}"]


def test_logged_metrics_belong_to_the_running_or_the_last_update(run):
    steps = ddp_lab.load_runs(run.path).steps.set_index(["rank", "step"])
    assert steps.eval_loss.dropna().to_dict() == {(0, 2): 0, (0, 7): 10, (1, 2): 1, (1, 7): 11}
    assert steps.only_first.dropna().to_dict() == {(0, 2): 7}
    assert steps.logged_loss.dropna().to_dict() == {(0, 3): 3, (1, 3): 3} and "note" not in steps


def test_the_profile_has_the_measured_steps_and_gives_way_to_the_scripts_own(run):
    for rank in range(2):
        events = run.json(f"traces/trace_rank{rank}.json")["traceEvents"]
        updates, marks = (
            [(event["ts"], event["ts"] + event["dur"]) for event in events if event["name"].startswith(name)]
            for name in ("Optimizer.step", "ProfilerStep#")
        )
        assert len(updates) == 5 and len(marks) >= 6  # one update was skipped
        assert all(any(begin <= update[0] and update[1] <= end for begin, end in marks) for update in updates)
    assert any("profiler slows" in note for note in run.result["notes"])


@pytest.mark.parametrize("mishap", ["broken_journal", "earlier_profiler"])
def test_no_profiler_of_the_labs_is_left_running_or_started_on_top(lab, mishap):
    run = lab("watch", *WARM, "world_size=1", "profile=torch", "--", FIXTURES / "scripts" / "profiled.py", mishap)
    assert run.said(0).strip() == "unharmed" and not (run.path / "traces").exists()


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs the extra deepspeed")
def test_the_loss_under_a_pipeline_a_dtensor_and_deepspeed(lab):
    run = lab("watch", *WARM, "world_size=1", "--", FIXTURES / "scripts" / "divided.py").passed()
    assert [line["loss"] for line in run.steps()] == pytest.approx(json.loads(run.said(0)))
    assert run.steps()[-1]["learning_rate"] == 0.25


def test_log_does_nothing_outside_the_lab(tmp_path):
    code = "import sys, ddp_lab; ddp_lab.log(a=1, b=object()); assert 'torch' not in sys.modules"
    ended = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr, list(tmp_path.iterdir())) == (0, b"", b"", [])
