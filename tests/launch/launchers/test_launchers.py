import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from ddp_lab.distributed.machine import usable_cores
from harness import SPECIMENS, TINY_REDUCER, shared_memory_files, wait_for

INSPECTOR = (*SPECIMENS, "workload=inspector")


def test_ranks_share_the_cores(lab):
    threads = lab(*INSPECTOR).passed().json("env_rank1.json")["threads"]
    assert threads == int(os.environ.get("OMP_NUM_THREADS", max(1, usable_cores() // 2)))


def test_local_ranks_listen_on_loopback_only(lab):
    info = lab(*INSPECTOR).passed().result["info"]
    assert len(info["listening_0"]) >= 2  # the store and gloo
    assert {*info["listening_0"], *info["listening_1"]} <= {"127.0.0.1", "::1"}


def test_each_job_has_its_own_variables(lab):
    sweep = lab(*INSPECTOR, "workload.variable=NCCL_DEBUG", "env.NCCL_DEBUG=WARN,null", "env.OMP_NUM_THREADS=3", "-m")
    assert [job.result["info"]["reversed"] for job in sweep.passed().jobs] == ["NRAW", None]
    env = sweep.jobs[0].json("env_rank0.json")
    assert (env["variables"]["NCCL_DEBUG"], env["threads"]) == ("WARN", 3)
    assert "HOME" not in env["variables"]


def test_ranks_outwait_the_group_timeout_while_one_prepares(lab):
    info = lab(*INSPECTOR, "workload.prepare_s=4", "timeout_s=2").passed().result["info"]
    assert (info["prepared_by_0"], info["prepared_by_1"]) == (0, 0)


def test_log_levels(lab):
    run = lab(*INSPECTOR).passed()
    logs = [(run.path / f"log_rank{rank}.txt").read_text() for rank in range(2)]
    assert [("an info line" in log, "a warning line" in log) for log in logs] == [(True, True), (False, True)]


def test_an_interpreter_without_torch_is_named(lab, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    outcome = lab(f"python={tmp_path}/bare/bin/python")
    assert outcome.code == 1
    assert "bare/bin/python: ModuleNotFoundError: No module named 'torch'" in outcome.result["error"]


def test_a_failing_rank_ends_the_job_with_its_traceback(lab):
    outcome = lab(*SPECIMENS, "workload=specimen", "workload.flaw=exception")
    first = outcome.result["findings"][0]
    assert (outcome.code, outcome.result["status"], first["kind"], first["ranks"]) == (1, "failed", "crash", [1])
    assert 'raise ValueError("the specimen broke")' in outcome.output
    assert len(outcome.steps(1)) == 2


def running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_running(process)]


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("local", signal.SIGINT),
        ("local", signal.SIGTERM),
        ("local", signal.SIGKILL),
        ("torchrun", signal.SIGINT),
        ("torchrun", signal.SIGKILL),
    ],
)
def test_no_process_outlives_the_parent(lab, launcher, number):
    process, run = lab.start(*INSPECTOR, "workload.linger=true", f"launcher={launcher}")
    try:
        children = wait_for(lambda: [run.json(f"report_rank{rank}.json")["info"]["child"] for rank in range(2)])
        family = psutil.Process(process.pid).children(recursive=True)
        assert set(children) < {member.pid for member in family}
        os.kill(run.json("env_rank1.json")["pid"], signal.SIGSTOP)
    finally:
        process.send_signal(number)
    output = process.communicate(timeout=30)[0]
    wait_for(lambda: not running(family), timeout_s=15)
    if number != signal.SIGKILL:
        assert (process.returncode, run.result["status"]) == (130, "interrupted")
        assert "Traceback" not in output


def test_an_interrupted_sweep_keeps_its_lines_and_starts_no_more_jobs(lab):
    process, sweep = lab.start(*SPECIMENS, "workload=specimen", "workload.flaw=slow", "steps=9999", "seed=1,2", "-m")
    try:
        wait_for(lambda: sweep.jobs and len(sweep.jobs[0].steps()) > 5)
    finally:
        process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    (job,) = sweep.jobs
    assert (process.returncode, job.result["status"]) == (130, "interrupted")
    assert [step["step"] for step in job.steps()][:5] == [0, 1, 2, 3, 4]
    assert job.result["metrics"]["step_time_ms_median"] > 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_many_jobs_neither_hang_nor_leak(lab, tmp_path):
    count = int(os.environ.get("SOAK_JOBS", 40))
    scratch = tempfile.mkdtemp(dir=tmp_path)
    shared_memory = shared_memory_files()
    with (tmp_path / "output").open("w") as output:
        environment = {**os.environ, "TMPDIR": scratch}
        process, sweep = lab.start(*TINY_REDUCER, f"seed=range({count})", "-m", env=environment, stdout=output)
    parent, samples, family = psutil.Process(process.pid), [], set()
    try:
        for job in (count // 10, count - 6):
            wait_for((sweep.path / str(job) / "result.json").exists, timeout_s=600)
            (server,) = parent.children()
            family |= set(parent.children(recursive=True))
            assert len(parent.children(recursive=True)) <= 5  # the server, and two ranks with their agents
            samples.append([(member.num_fds(), member.memory_info().rss / 2**20) for member in (parent, server)])
        assert process.wait(120) == 0
    finally:
        process.kill()
    for (early_files, early_mib), (late_files, late_mib) in zip(*samples, strict=True):
        assert late_files <= early_files + 6 and late_mib <= early_mib + 15
    assert [job.result["status"] for job in sweep.jobs] == ["passed"] * count
    assert not running(family)
    wait_for(lambda: shared_memory_files() <= shared_memory, timeout_s=30)
    assert [name for name in os.listdir(scratch) if not name.startswith("torchinductor_")] == []
