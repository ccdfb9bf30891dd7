import contextlib
import json
import os
import random
import signal
import time

import psutil
import pytest

from ddp_lab.analysis.runs import read_runs
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Ending, Finding, Result
from ddp_lab.launch.restarts import lost_rank
from harness import SPECIMENS, Outcome, call, wait_for

JOB = (*SPECIMENS, "workload=resumable", "precision=fp16_mixed", "warmup_steps=0", "steps=8", "verify=false")


def course(outcome, rank=0):
    return [(step["step"], step["loss"], step["loss_scale"]) for step in outcome.steps(rank)]


@pytest.fixture(scope="module")
def straight(module_lab):
    return course(module_lab(*JOB).passed())


@pytest.mark.parametrize(("fault", "cause", "patience_s"), [("kill", "crash", 60), ("freeze", "stall", 2)])
def test_a_lost_rank_costs_the_steps_since_the_checkpoint(lab, straight, fault, cause, patience_s):
    began = time.time()
    keys = ("checkpoint_every=3", "max_restarts=2", f"hang_timeout_s={patience_s}")
    outcome = lab(*JOB, *keys, f"fault={fault}", "fault.step=5").passed()
    assert course(outcome) == course(outcome, rank=1) == straight
    result, metrics = outcome.result, outcome.result["metrics"]
    assert (metrics["restarts"], metrics["steps_lost"], metrics["total_steps"]) == (1, 2, 8)
    assert (2 if fault == "freeze" else 0) < metrics["seconds_lost"] < time.time() - began
    assert result["tables"]["restarts"][0].items() >= {"cause": cause, "ranks": "1", "resumed_at_step": 3}.items()
    assert result["drill"]["caught"] and not [f for f in result["findings"] if f["severity"] == "error"]
    assert "Restart 1 of 2, from step 3" in outcome.output

    attempt = Outcome(1, "", outcome.path / "attempts" / "1")
    assert attempt.result["status"] == "failed" and len(attempt.steps()) == 5
    code, output = call("diagnose", attempt.path, "--format", "json")
    assert code == 1 and json.loads(output)["findings"][0]["kind"] == cause
    assert len(read_runs([outcome.path.parent])[0]) == 1


# A save has five calls: it flushes the state, the manifest and their folder, renames that, and flushes the rename.
# Two more remove the checkpoint before it.
@pytest.mark.parametrize(("call_number", "resumed_at"), [(1, 0), (7, 2), (9, 2), (11, 4), (12, 4)])
def test_a_kill_inside_a_save_leaves_a_whole_checkpoint(lab, straight, call_number, resumed_at):
    keys = ("checkpoint_every=2", "checkpoint_keep=1", "max_restarts=1", f"workload.die_at_call={call_number}")
    outcome = lab(*JOB, *keys).passed()
    assert course(outcome) == straight
    assert outcome.result["tables"]["restarts"][0]["resumed_at_step"] == resumed_at
    assert os.listdir(outcome.path / "checkpoints") == ["step_00000008"]


def test_kills_at_any_moment_change_no_bit(lab):
    """A job that saves after every step spends much of its time saving. At last the whole command is killed."""
    job = ("workload=mlp", "world_size=3", "bucket_cap_mb=0.01", "precision=fp16_mixed", "warmup_steps=0")
    process, first = lab.start(*job, "steps=100000", "checkpoint_every=1", "max_restarts=9")
    chance, pids = random.Random(0), []

    def new_pids():
        found = [first.json(f"env_rank{rank}.json")["pid"] for rank in range(3)]
        return not set(found) & set(pids) and found

    try:
        for victim in (0, 1, 2, None):
            pids = wait_for(new_pids)
            if victim != 1:  # that one dies while it resumes
                done = len(wait_for(first.steps))
                wait_for(lambda done=done: len(first.steps()) > done + 1)
                time.sleep(chance.uniform(0, 0.02))
            os.kill(process.pid if victim is None else pids[victim], signal.SIGKILL)
    finally:
        process.kill()
        process.communicate()
    wait_for(lambda: not any(map(is_alive, pids)))
    assert len(os.listdir(first.path / "attempts")) == 3

    steps = f"steps={len(first.steps()) + 3}"
    rest, whole = lab(*job, steps, f"resume_from={first.path}").passed(), course(lab(*job, steps).passed())
    step = rest.result["metrics"]["resumed_at_step"]
    assert course(first)[:step] + course(rest) == whole and step >= len(whole) - 4


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_the_restarts_run_out(lab):
    outcome = lab(*JOB, "workload.flaw=always_raises", "max_restarts=2")
    assert outcome.code == 1 and outcome.result["findings"][0]["kind"] == "crash"
    assert outcome.result["metrics"]["restarts"] == 2 and sorted(os.listdir(outcome.path / "attempts")) == ["1", "2"]


@pytest.mark.parametrize(
    ("status", "kind", "scheduler", "restarts"),
    [
        ("failed", "transport_stall", None, True),
        ("failed", "non_finite", None, False),
        ("failed", None, None, False),
        ("interrupted", "crash", None, False),
        ("failed", "crash", "The scheduler ended Slurm job 1: one of its nodes failed (NODE_FAIL).", True),
        ("failed", "crash", "The scheduler ended Slurm job 1: it was cancelled (CANCELLED).", False),
    ],
)
def test_only_a_lost_rank_is_a_reason(tmp_path, status, kind, scheduler, restarts):
    folder = RunFolder(tmp_path)
    folder.write_ending(Ending(0.0, "failed", scheduler=scheduler))
    findings = [Finding(kind, "error", "")] if kind else [Finding("straggler", "warning", "")]
    assert bool(lost_rank(Result(status, "", 2, "", "", "", findings=findings), folder)) is restarts


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (("workload=ulysses", "checkpoint_every=2"), "checkpoint_every needs the lab's training loop"),
        (
            ("launcher=kubeflow", "kubeflow.volume_claim=c", "max_restarts=1"),
            "cannot start them again",
        ),
    ],
)
def test_keys_that_could_do_nothing_are_refused(lab, keys, words):
    outcome = lab(*keys)
    assert outcome.code == 2 and words in outcome.output
