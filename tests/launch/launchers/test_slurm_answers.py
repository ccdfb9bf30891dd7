"""Answers that the tests' own cluster cannot give. Shell scripts stand in for Slurm's programs."""

from types import SimpleNamespace

import pytest

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.launch import follower
from ddp_lab.launch.launchers import slurm
from harness import RANK_INFO

FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
DOWN = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Sets what each program does; by default it prints nothing. Each call's arguments and variables are kept."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(slurm, "_LEAST_PAUSE_S", 0)

    def install(**scripts):
        for name in ("sbatch", "srun", "squeue", "scontrol", "sacct", "scancel"):
            record = f'echo "$*" >> {folder}/{name}.calls; export -p > {folder}/{name}.variables'
            (folder / name).write_text(f"#!/bin/sh\n{record}\n{scripts.get(name, '')}\n")
            (folder / name).chmod(0o755)
        return folder

    return install


@pytest.mark.parametrize(
    ("scripts", "state"),
    [
        ({}, "pending (Slurm does not answer)"),
        ({"squeue": DOWN, "sacct": "echo FAILED"}, "pending (Slurm does not answer)"),
        ({"scontrol": "echo '   JobState=RUNNING Reason=None Dependency=(null)'"}, "running"),
        ({"squeue": "echo 'CLUSTER: east'; echo 'PENDING|Priority'"}, "pending (Priority)"),
        ({"squeue": "echo 'REVOKED|None'; echo 'COMPLETING|None'"}, "completing"),
        ({"squeue": "echo 'REVOKED|None'"}, "running"),
        ({"scontrol": FORGOTTEN}, None),
        ({"squeue": FORGOTTEN}, None),
    ],
)
def test_a_job_is_over_only_when_slurm_says_so(programs, tmp_path, scripts, state):
    programs(**scripts)
    assert slurm._Job("7", None, tmp_path).state() == state


@pytest.mark.parametrize(
    ("account", "logged", "state"),
    [
        ("OUT_OF_MEMORY", "", "OUT_OF_MEMORY"),
        ("CANCELLED by 0", "", "CANCELLED"),
        ("", "", "CANCELLED"),
        ("", "DUE TO TIME LIMIT ", "TIMEOUT"),
        ("", "DUE TO PREEMPTION ", "PREEMPTED"),
        ("", "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ", "NODE_FAIL"),
    ],
)
def test_the_end_of_a_forgotten_job_is_in_the_accounts_or_its_log(programs, tmp_path, account, logged, state):
    programs(squeue=FORGOTTEN, sacct=f"echo {account}")
    (tmp_path / "7_0_log.out").write_text(f"error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 {logged}***\n")
    job = slurm._Job("7", None, tmp_path)
    assert job.state() is None and job.verdict().endswith(f"({state}).")


def test_a_cancellation_is_repeated_until_the_controller_takes_it(programs, tmp_path):
    job = slurm._Job("7", "east", tmp_path)
    programs(scancel=DOWN)
    job.cancel()
    folder = programs()
    job.state(soon=True), job.state(soon=True)
    assert (folder / "scancel.calls").read_text() == "--clusters=east 7\n" * 2


@pytest.mark.parametrize("allocation", [{}, {"SLURM_JOB_ID": "3"}])
def test_a_job_is_followed_on_the_cluster_that_took_it(lab, programs, monkeypatch, allocation):
    folder = programs(sbatch="echo Submitted batch job 7 on cluster west", squeue="echo 'TIMEOUT|None'")
    site = {"SLURM_CONF_SERVER": "controller.invalid", "SLURM_CLUSTERS": "east,west", "SLURM_MPI_TYPE": "pmix"}
    for name, value in (site | allocation | {"SLURM_CPU_BIND": "none"}).items():
        monkeypatch.setenv(name, value)
    assert "Slurm job 7 on west: it reached its time limit" in lab("launcher=slurm").first_finding("message")[0]
    submitted, asked = ((folder / f"{name}.variables").read_text() for name in ("sbatch", "squeue"))
    assert all(name in submitted for name in site) and "SLURM_JOB_ID" not in submitted
    assert ("SLURM_CPU_BIND" in submitted) == (not allocation)
    assert "SLURM_CONF_SERVER" in asked and (folder / "squeue.calls").read_text().startswith("--clusters=west ")


def test_a_failed_jobs_result_counts_though_slurm_never_answers(lab, programs, tmp_path, monkeypatch):
    launch, states = SimpleNamespace(folder=RunFolder(lab("watch", "--", RANK_INFO, "fail").path)), []
    programs(squeue=DOWN)
    monkeypatch.setattr(follower, "_VERDICT_S", 0.5)

    def on_tick(state):
        states.append(state)
        assert len(states) < 50

    assert follower.follow(launch, slurm._Job("7", None, tmp_path), on_tick, print).status == "failed"
    assert states[-1] == "pending (Slurm does not answer)"
