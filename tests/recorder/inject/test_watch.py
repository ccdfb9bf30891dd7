import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import FIXTURES, ROOT, WARM, call

SCRIPTS = FIXTURES / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def alarms(outcome):
    return [f for f in outcome.result["findings"] if f["kind"] != "oversubscribed"] + outcome.result["notes"]


def checksums(outcome):
    return [outcome.said(rank) for rank in range(3)]


def reports(stdout):
    return sorted(map(json.loads, stdout.splitlines()), key=lambda report: report["variables"])


@pytest.mark.parametrize(
    ("launcher", "command"), [("local", ["surroundings.py"]), ("torchrun", ["-m", "surroundings"])]
)
def test_a_script_is_started_as_torchrun_would(lab, launcher, command):
    command = [*command, "--lr", "0.1", "a b", "it's ${x} \\${y}", "-m", "--help", "k=[1,2]", "--", "--token", "s3cr"]
    process, run = lab.start("watch", f"launcher={launcher}", "--", *command, cwd=SCRIPTS, stderr=subprocess.PIPE)
    bare = subprocess.run(
        [*TORCHRUN, "--nproc-per-node=2", *command], cwd=SCRIPTS, capture_output=True, text=True, timeout=120
    )
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert reports(stdout) == reports(bare.stdout) and len(reports(stdout)) == 2
    assert "to stderr from 1" in stderr
    assert [(step["step"], step["warmup"], step["samples"]) for step in run.steps()][:2] == [
        (0, True, 3),
        (1, False, 3),
    ]
    assert run.result["metrics"]["step_time_ms_median"] > 0 and run.result["backend"] == "gloo"
    assert not any("s3cr" in path.read_text() for path in (run.path / "job.json", *run.path.glob(".hydra/*")))


def test_a_sweep_of_ddp_keys_in_an_environment_with_only_torch(lab, tmp_path, capfd):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "theirs"], check=True)
    (site,) = (tmp_path / "theirs").glob("lib/*/site-packages")
    needs = (
        "torch",
        "functorch",
        "sympy",
        "mpmath",
        "networkx",
        "jinja2",
        "markupsafe",
        "typing_ext",
        "filelock",
        "fsspec",
    )
    for package in Path(torch.__file__).parent.parent.iterdir():
        if package.name.startswith((*needs, "nvidia", "cuda", "triton")):
            (site / package.name).symlink_to(package)
    (site / "sitecustomize.py").write_text("import os; os.environ['STEPS'] = '7'")
    keys = (f"python={tmp_path}/theirs/bin/python", "bucket_cap_mb=null,0.5", "comm_hook=fp16", "env.PYTHONPATH=null")
    jobs = lab("watch", *keys, "-m", "--", SCRIPTS / "surroundings.py").passed().jobs
    found = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [report["bucket_bytes"] for report in found] == [100 * 2**20] * 2 + [2**19] * 2
    assert found[0]["prefix"] == f"{tmp_path}/theirs" and len(jobs[0].steps()) == 7 and alarms(jobs[0]) == []
    assert '"float16"' in next(jobs[0].path.glob("journal/rank0.*.0.jsonl")).read_text()


def test_healthy_look_alikes_give_no_finding_and_the_same_numbers(lab):
    bare = lab("watch", *WARM, "env.DDP_LAB_UNWATCHED=1", "world_size=3", "--", SCRIPTS / "healthy.py").passed()
    assert not list(bare.path.glob("journal/*.jsonl"))
    outcome = lab("watch", *WARM, "world_size=3", "--", SCRIPTS / "healthy.py").passed()
    assert alarms(outcome) == [] and "error:" not in outcome.output
    assert len(checksums(bare)) == 3 and checksums(outcome) == checksums(bare)
    assert any(step.get("skipped") for step in outcome.steps())


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "fsdp", "compiled", "local_sgd"])
def test_a_framework_is_followed_without_a_false_alarm(lab, framework):
    launcher = () if framework == "compiled" else WARM  # the compiler must be imported after the recorder came in
    outcome = lab("watch", *launcher, "--", SCRIPTS / "frameworks.py", framework).passed()
    assert alarms(outcome) == []
    assert [len(outcome.steps(rank)) for rank in range(2)] == [8, 8]


def test_a_script_that_is_itself_a_hydra_app(lab, tmp_path):
    outcome = lab("watch", *WARM, "--", SCRIPTS / "hydra_app.py", "+failing_rank=1", f"hydra.run.dir={tmp_path}/theirs")
    first = outcome.result["findings"][0]
    assert (first["kind"], first["ranks"]) == ("crash", [1]) and "ValueError: inside the app" in first["message"]
    assert (tmp_path / "theirs" / ".hydra").is_dir()


@pytest.mark.parametrize(
    ("method", "flaw", "expected"),
    [("fork", "none", []), ("spawn", "exception", [([2], 3, "exception")]), ("fork", "kill", [([2], 3, "signal")])],
)
def test_a_script_is_followed_into_the_ranks_that_it_spawns(lab, method, flaw, expected):
    outcome = lab("watch", *(WARM if method == "fork" else ()), "--", SCRIPTS / "spawner.py", method, flaw)
    assert [(f["ranks"], f["step"], f["cause"]) for f in alarms(outcome)] == expected
    assert (outcome.code, outcome.result["world_size"], len(outcome.steps(2))) == ((1, 3, 3) if expected else (0, 3, 6))


def test_only_one_copy_of_a_script_that_spawns_trains_and_its_ranks_get_no_variables_of_the_labs(lab, tmp_path):
    for method in ("torch", "plain"):
        (marks := tmp_path / method).mkdir()
        outcome = lab("watch", *WARM, "world_size=3", "--", SCRIPTS / "self_starter.py", method, marks).passed()
        assert (outcome.result["world_size"], alarms(outcome)) == (2, [])
        assert sorted(path.read_text() for path in marks.iterdir()) == ["0 {}", "1 {}", "parent"]


def test_a_script_that_only_mentions_spawning_gets_all_its_ranks(lab, tmp_path):
    text = (ROOT / "examples" / "train.py").read_text()
    (tmp_path / "train.py").write_text(f"import numpy\nnumpy.random.SeedSequence(0).spawn(8)\n{text}")
    outcome = lab("watch", *WARM, "--", tmp_path / "train.py")
    assert (outcome.code, outcome.result["world_size"], *outcome.first_finding("kind")) == (1, 2, "collective_mismatch")


def test_steps_ends_a_script_early_and_runs_no_more_of_it(lab, tmp_path):
    outcome = lab("watch", "steps=2", "--", SCRIPTS / "two_wrappers.py").passed()
    assert alarms(outcome) == []
    assert [[step["warmup"] for step in outcome.steps(rank)] for rank in range(2)] == [[True, False, False]] * 2
    assert outcome.said(0) == outcome.said(1) == "started\n"
    (marks := tmp_path / "marks").mkdir()
    spawned = lab("watch", *WARM, "steps=1", "--", SCRIPTS / "self_starter.py", "torch", marks).passed()
    assert (alarms(spawned), len(spawned.steps(1)), list(marks.iterdir())) == ([], 2, [])


def test_ranks_that_form_no_group_do_not_pass(lab, tmp_path):
    (tmp_path / "plain.py").write_text("print('hello')")
    outcome = lab("watch", "--", tmp_path / "plain.py")
    assert (outcome.code, *outcome.first_finding("kind", "cause")) == (1, "rendezvous_failure", "no_group")
    alone = lab("watch", "world_size=1", "--", tmp_path / "plain.py").passed()
    assert "never called init_process_group" in alone.result["notes"][0]
    (tmp_path / "plain.py").write_text("import absent")
    first = lab("watch", "--", tmp_path / "plain.py").result["findings"][0]
    assert (first["ranks"], first["message"][:17]) == ([], "Every rank failed")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "watch needs a script or a command after --"),
        (["--", "absent.py"], "absent.py does not exist"),
        (["--", "no-such-launcher", "train.py"], "no-such-launcher does not exist"),
        (["world_size=4", "--", "true"], "world_size= has no effect on true"),
        (["max_restarts=1", "--", "true"], "max_restarts=1 has no effect on true"),
        (["workload.command=true", "--", os.devnull], "workload.command= would be ignored"),
        (["grad_accum=2", "--", os.devnull], "grad_accum=2 has no effect on a script"),
        (["probe_buckets=true", "--", os.devnull], "Add steps=N"),
        (["steps=2", "workload.stop_after_steps=false", "--", os.devnull], "without workload.stop_after_steps"),
        (["fault=kill", "--", os.devnull], "needs the lab's training loop"),
    ],
)
def test_refusals(arguments, expected):
    code, output = call("watch", *arguments)
    assert code == 2 and expected in output
