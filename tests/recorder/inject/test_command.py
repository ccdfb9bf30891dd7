"""`watch -- COMMAND`: the user's own launcher, below the lab."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.runs.attempts import claim_rank, of_command, put_last_on_top
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Exit, World
from harness import FIXTURES, ROOT, Outcome, call, start, wait_for

STAGES = FIXTURES / "scripts" / "stages.py"
TORCHRUN = (Path(sys.executable).with_name("torchrun"), "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
TORCHRUN += ("--local-addr=127.0.0.1",)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wrapper(folder, *lines):
    (folder / "run.sh").write_text("\n".join([f"export MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}", *lines, ""]))
    (folder / "run.sh").chmod(0o755)
    return folder / "run.sh"


def stage(*arguments):
    """A line of shell that starts ranks as torchrun would, for the price of one import of torch."""
    return " ".join(map(str, [sys.executable, STAGES, *arguments]))


def test_torchrun_is_run_as_it_is_and_the_examples_fault_is_named(lab):
    outcome = lab("watch", "--", *TORCHRUN, "--nproc-per-node=3", ROOT / "examples" / "train.py")
    assert (outcome.code, outcome.result["world_size"]) == (1, 3)
    assert outcome.first_finding("kind", "ranks") == ("collective_mismatch", [0])
    assert "train.py:10" in outcome.output


def test_a_wrappers_restarts_and_jobs_are_kept_apart(lab, tmp_path):
    retried = stage(2, "fails_once", tmp_path / "failed")
    outcome = lab("watch", "--", wrapper(tmp_path, "cd /", f"{retried} || {retried}", stage(3, "healthy"))).passed()
    result, attempts = outcome.result, [Outcome(0, "", outcome.path / "attempts" / number) for number in "12"]
    assert (result["world_size"], result["metrics"]["restarts"], len(outcome.steps(2))) == (3, 1, 6)
    assert [(f["kind"], f["severity"]) for f in result["findings"] if f["kind"] != "oversubscribed"] == [
        ("crash", "warning")
    ]
    assert attempts[0].first_finding("kind", "ranks", "step") == ("crash", [1], 3)
    assert (attempts[1].result["status"], len(attempts[1].steps(1))) == ("passed", 6)


def test_a_deadlock_ends_its_ranks_and_the_wrapper_goes_on_but_does_not_pass(lab, tmp_path):
    outcome = lab("watch", "--", wrapper(tmp_path, stage(2, "deadlocks"), stage(2, "healthy")))
    assert (outcome.code, outcome.result["exit_status"], len(outcome.steps(1))) == (1, 0, 6)
    assert outcome.first_finding("kind", "message")[1].startswith("In attempts/1: Ranks 0, 1 wait for each other")
    code, output = call("diagnose", outcome.path)
    assert (code, "wait for each other" in output) == (1, True)


def test_a_dead_rank_is_reported_at_once_and_left_to_the_launcher_whose_status_counts(lab, tmp_path):
    with (tmp_path / "output").open("w") as output:
        process, run = lab.start(
            "watch", "--", wrapper(tmp_path, stage(2, "outlives", tmp_path / "go"), "exit 7"), stdout=output
        )
    try:
        wait_for(lambda: "crash: Rank 1 was killed by SIGKILL" in (tmp_path / "output").read_text())
    finally:
        (tmp_path / "go").touch()
    assert (process.wait(60), run.json("exit_rank0.json")["code"], run.result["status"]) == (7, 0, "failed")


def test_steps_ends_the_wrapper_too(lab, tmp_path):
    script = wrapper(tmp_path, f"trap 'touch {tmp_path}/on' EXIT", stage(2, "healthy"), f"touch {tmp_path}/on")
    outcome = lab("watch", "steps=2", "--", script).passed()
    assert (len(outcome.steps(1)), (tmp_path / "on").exists()) == (3, False)


def test_a_rank_that_fails_before_it_joins_is_blamed_and_not_the_one_that_waits(lab, tmp_path):
    (tmp_path / "early.py").write_text(
        "import os, pathlib, time\n"
        "if os.environ['RANK'] == '1':\n"
        f"    while not list(pathlib.Path('{tmp_path}').glob('*/env_rank0.json')):\n        time.sleep(0.1)\n"
        "    raise FileNotFoundError('shard 1')\n"
        "import torch\ntorch.distributed.init_process_group('gloo')\n"
    )
    outcome = lab("watch", "--", *TORCHRUN, "--nproc-per-node=2", tmp_path / "early.py")
    assert outcome.first_finding("kind", "ranks", "cause") == ("crash", [1], "exception")


def test_two_nodes_that_each_run_watch_share_the_folder(tmp_path):
    (tmp_path / "rank.py").write_text("import torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\n")
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = ("watch", "hydra.run.dir=run", "--", sys.executable, "rank.py")
    nodes = [start(*words, cwd=tmp_path, env=os.environ | group | {"RANK": rank}) for rank in "01"]
    run, _ = (Outcome(0, "", tmp_path / "run").ended(node).passed() for node in nodes)
    assert (run.result["world_size"], run.result["checks"], run.json("env_rank1.json")["backend"]) == (2, [], "gloo")


@pytest.mark.parametrize(("command", "code"), [("exit 0", 1), ("exit 5", 5), ("kill -USR1 $$", 128 + signal.SIGUSR1)])
def test_a_command_without_ranks_is_no_pass(lab, command, code):
    outcome = lab("watch", "--", "sh", "-c", command)
    assert (outcome.code, outcome.result["status"], outcome.result["world_size"]) == (code, "failed", 0)
    assert ("No rank was recorded" if code == 1 else f"sh exited with status {code}") in outcome.output


def test_a_command_that_removes_the_folder_before_any_rank_was_seen_is_no_pass(lab, tmp_path):
    outcome = lab("watch", "--", "rm", "-r", tmp_path / "run0")
    assert (outcome.code, "No rank was recorded" in outcome.output) == (1, True)


def test_a_file_that_cannot_be_run_is_refused_with_the_remedy(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = wrapper(tmp_path)
    assert "Write ./run.sh" in lab("watch", "--", "run.sh").output
    script.chmod(0o644)
    assert "chmod +x ./run.sh" in lab("watch", "--", "./run.sh").output


def test_a_wrapper_that_replaces_pythonpath_is_still_followed(lab, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    shutil.copy(ROOT / "src" / "ddp_lab_watch.pth", site)  # as installing the lab does
    line = f"PYTHONPATH={os.path.dirname(pytest.__path__[0])} {tmp_path}/env/bin/python {STAGES} 2 healthy"
    assert lab("watch", "--", wrapper(tmp_path, line)).passed().result["world_size"] == 2


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from("ab")), min_size=1, max_size=5), st.randoms())
def test_ranks_of_jobs_in_turn_agree_on_their_folder_in_any_order(tmp_path_factory, jobs, random):
    run = RunFolder(tmp_path_factory.mktemp("run"))
    for number, (size, address) in enumerate(jobs):
        ranks = random.sample(range(size), random.randint(1, size))  # some may never come
        (folder,) = {claim_rank(run, World(size, address, str(number)), rank, started_at=number) for rank in ranks}
        folder.rank(random.choice(ranks)).write(Exit(number + 0.5, 1))
    for _ in range(2):
        assert [folder.read_world().program for folder in of_command(run)] == list(map(str, range(len(jobs))))
        put_last_on_top(run)
    assert json.loads((run.path / "world.json").read_text())["program"] == str(len(jobs) - 1)
