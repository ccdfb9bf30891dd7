import pytest

import ddp_lab
from harness import SPECIMENS

STEPS = (*SPECIMENS, "warmup_steps=1", "steps=4")


def test_an_evaluation_is_logged_and_leaves_the_training_as_it_was(lab):
    plain = lab(*STEPS, "workload=resumable", "eval_every=3").passed()
    run = lab(*STEPS, "workload=evaluated", "eval_every=3").passed()
    assert [line["loss"] for line in run.steps()] == [line["loss"] for line in plain.steps()]
    assert "eval_every has no effect, since workload=resumable has no evaluate()." in plain.result["notes"]

    steps, metrics = ddp_lab.load_runs(run.path).steps, run.result["metrics"]
    assert sorted(steps.step[steps.eval_loss.notna()]) == [2, 2, 4, 4]
    assert metrics["eval_loss"] == pytest.approx(steps.eval_loss[steps.step == 4].mean()) and metrics["own_rank"] == 0.5
    # The gradient check has replayed loss() since, and that is not logged.
    assert run.check("gradient_matches")["passed"] and metrics["own_loss"] == pytest.approx(metrics["loss_last"])


def test_an_evaluation_must_name_its_metrics(lab):
    run = lab(*STEPS, "workload=evaluated", "workload.flaw=no_mapping", "world_size=1")
    assert run.code == 2 and "evaluate() of workload=evaluated returned a float" in run.result["error"]
