import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from harness import RANK_INFO, ROOT, SPECIMENS, SUMS, call, wait_for

pytestmark = pytest.mark.usefixtures("slurm")
TWO_NODES = ("watch", "launcher=slurm", "nodes=2", "world_size=4")


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def queue():
    return ask("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%i").split()


def test_an_overlay_reaches_sbatch_and_the_ranks_whatever_defaults_the_user_exports(lab, tmp_path, monkeypatch):
    defaults = {"SBATCH_ACCOUNT": "other", "SBATCH_TIMELIMIT": "5", "SBATCH_EXPORT": "NONE", "SBATCH_ARRAY_INX": "0-1"}
    for name, value in (defaults | {"SQUEUE_PARTITION": "other", "SQUEUE_ACCOUNT": "other"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster" / "ours.yaml").write_text(
        "defaults: [override /launcher: slurm]\nnodes: 2\nworld_size: 4\n"
        "slurm:\n  partition: main\n  account: physics\n  time: 1:30:00\n  cpus_per_task: 2\n"
        "  setup: [export WORD='set up', export MY_TOKEN='a-long-secret']\n  options:\n    comment: two words\n"
    )
    run = lab("watch", "--config-dir", tmp_path, "cluster=ours", "--", RANK_INFO, "it's")
    infos = run.passed().rank_infos()
    assert ["".join(info[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")) for info in infos] == [
        *("000", "110", "201", "311")
    ]
    assert {(info["WORD"], info["token"][::-1], *info["args"]) for info in infos} == {
        ("set up", "a-long-secret", "it's")
    }
    (script,) = (run.path / "slurm").glob("*_submission.sh")
    shown = ask("scontrol", "show", "job", script.name.partition("_")[0])
    for part in ("Account=physics", "TimeLimit=01:30:00", "NodeList=n[1-2]", "CPUs/Task=2", "Comment=two words"):
        assert part in shown
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"a-long-secret" in path.read_bytes()]


def test_a_hang_on_two_nodes_is_diagnosed(lab):
    run = lab("watch", "launcher=slurm", "nodes=2", "hang_timeout_s=5", "--", SUMS, 9, "stall")
    assert (run.code, *run.first_finding("kind", "ranks")) == (1, "stall", [1])
    assert "sum 2" in run.said(0)


def test_a_sweep_waits_in_the_queue_together_and_that_is_no_hang(lab):
    waiting = ("slurm.options.hold=true", "hang_timeout_s=3", "env.WORD=a,b,c", "-m")
    process, sweep = lab.start("watch", "launcher=slurm", *waiting, "--", RANK_INFO)
    wait_for(lambda: len(queue()) == 3)
    time.sleep(4)
    ask("scontrol", "release", ",".join(queue()))
    assert [job.rank_infos()[1]["WORD"] for job in sweep.ended(process).passed().jobs] == ["a", "b", "c"]
    assert "is pending (JobHeldUser)" in sweep.output


def test_ctrl_c_cancels_the_running_job_and_the_queued_ones(lab):
    arguments = (*TWO_NODES, "slurm.options.exclusive=true", "repeat=0,1,2", "-m", "--", RANK_INFO, "linger")
    process, sweep = lab.start(*arguments, env=os.environ | {"SCANCEL_PARTITION": "other"})
    try:
        wait_for(lambda: len(queue()) == 3 and sweep.jobs[0].said(3))
    finally:
        process.send_signal(signal.SIGINT)
    assert (sweep.ended(process).code, queue()) == (130, [])
    assert [job.result["status"] for job in sweep.jobs] == ["interrupted"] * 3


def test_a_job_that_the_scheduler_ended_says_so(lab):
    process, run = lab.start(*TWO_NODES, "--", RANK_INFO, "linger")
    wait_for(lambda: all(map(run.said, range(4))))
    ask("scancel", *queue())
    assert (run.ended(process).code, *run.first_finding("cause", "ranks")) == (1, "scheduler", [])
    assert "it was cancelled (CANCELLED)" in call("diagnose", run.path)[1]


def test_a_slurm_without_a_cluster_is_unsupported(lab, tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho fatal: Could not establish a configuration source >&2; exit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    result = lab("launcher=slurm").result
    assert result["status"] == "unsupported" and "no cluster answers" in result["error"]


def test_slurms_refusal_and_a_failed_set_up_line_are_shown(lab):
    refused = lab("launcher=slurm", "slurm.partition=elsewhere")
    assert (refused.code, "invalid partition" in refused.result["error"]) == (2, True)
    assert "slurm.partition=elsewhere, slurm.time=30" in refused.result["error"]
    assert refused.output.count("invalid partition specified") == 1
    failed = lab("launcher=slurm", "slurm.setup=['echo no such module; exit 9']")
    assert (failed.code, failed.result["error"].splitlines()[-1]) == (1, "no such module")


def test_the_users_own_srun_may_fill_nodes_unequally_and_one_task_is_no_world(lab):
    process, run = lab.start(*SPECIMENS, "workload=inspector", prefix=("srun", "-N2", "-n3"))
    assert (run.ended(process).passed().result["launcher"], run.json("job.json")["nodes"]) == ("external", 2)
    assert [run.json(f"env_rank{rank}.json")["local_rank"] for rank in range(3)] == [0, 1, 0]
    process, run = lab.start("watch", "--", RANK_INFO, prefix=("srun", "-n1"))
    assert (run.ended(process).passed().result["launcher"], len(run.rank_infos())) == ("local", 2)


def test_the_users_own_srun_is_watched_on_both_nodes(lab, slurm, tmp_path):
    text = (ROOT / "examples" / "train.py").read_text()
    variables = "import os; os.environ.update(RANK=os.environ['SLURM_PROCID'], WORLD_SIZE=os.environ['SLURM_NTASKS'])"
    (tmp_path / "train.py").write_text(text.replace("\n\n", f"\n{variables}\n", 1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    process, run = lab.start(
        "watch", "--", "srun", "-N2", "-n3", sys.executable, tmp_path / "train.py", env=os.environ | group
    )
    assert (run.ended(process).result["world_size"], *run.first_finding("kind", "ranks")) == (
        3,
        "collective_mismatch",
        [0],
    )
    assert run.code > 0 and "train.py:10" in run.output
