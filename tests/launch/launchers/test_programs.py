"""mpirun and accelerate, with scripts that need no torch, and what every launcher refuses."""

import os
import signal
from types import SimpleNamespace

import psutil
import pytest

from ddp_lab.launch.launchers.mpirun import _may_leave_this_host
from harness import RANK_INFO, TINY_REDUCER, wait_for

AWKWARD = ["a b", "it's", '"$HOME"', "${local_rank}", "$$", "; exit 3", ""]
TOKEN = "0123456789abcdef"


@pytest.fixture(params=["open_mpi", "mpich"])
def mpirun(request):
    return "launcher=mpirun", f"mpirun.program={request.getfixturevalue(request.param)}"


def test_mpirun_passes_on_arguments_variables_and_secrets(lab, mpirun, tmp_path):
    (tmp_path / "my hosts").write_text("localhost\n")
    hostfile = f"mpirun.hostfile={tmp_path}/my hosts"
    variables = ("env.WORD=it's $HOME", f"env.MY_TOKEN={TOKEN}")
    run = lab("watch", *mpirun, hostfile, "world_size=3", *variables, "--", RANK_INFO, *AWKWARD).passed()
    infos = run.rank_infos()
    assert [(info["RANK"], info["LOCAL_RANK"], info["WORLD_SIZE"]) for info in infos] == [(r, r, "3") for r in "012"]
    assert {(info["WORD"], info["token"], *info["args"]) for info in infos} == {("it's $HOME", TOKEN[::-1], *AWKWARD)}
    assert len({info["MASTER_PORT"] for info in infos}) == 1
    assert not [path for path in run.path.rglob("*") if path.is_file() and TOKEN in path.read_text()]


def test_a_failure_under_mpirun_is_the_ranks_own(lab, mpirun):
    run = lab("watch", *mpirun, "--", RANK_INFO, "fail")
    assert (run.code, *run.first_finding("kind", "ranks")) == (1, "crash", [1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_none_of_the_labs_ranks_outlives_the_parent_of_mpirun(lab, open_mpi, number):
    process, run = lab.start(*TINY_REDUCER, "steps=1000000", "launcher=mpirun", f"mpirun.program={open_mpi}")
    try:
        wait_for(lambda: run.steps(0) and run.steps(1))
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(number)
    run.ended(process, 30)
    assert not [member for member in psutil.wait_procs(family, timeout=15)[1] if member.status() != "zombie"]
    if number == signal.SIGINT:
        assert (run.code, run.result["status"]) == (130, "interrupted")


def test_a_killed_agent_counts_as_its_ranks_death(lab, open_mpi):
    process, run = lab.start(*TINY_REDUCER, "steps=1000000", "launcher=mpirun", f"mpirun.program={open_mpi}")
    wait_for(lambda: run.steps(0) and run.steps(1))
    os.kill(psutil.Process(run.json("env_rank1.json")["pid"]).ppid(), signal.SIGKILL)
    assert run.ended(process, 30).first_finding("kind", "ranks") == ("crash", [1])


def test_mpiruns_own_complaint_is_shown(lab, open_mpi):
    run = lab("launcher=mpirun", f"mpirun.program={open_mpi}", "mpirun.args=[--no-such-flag]")
    assert (run.code, *run.first_finding("kind", "ranks")) == (1, "rendezvous_failure", [])
    assert "--no-such-flag" in run.output


def test_accelerate_takes_a_config_and_arguments_and_one_rank(lab, tmp_path, capfd):
    (tmp_path / "my.yaml").write_text("distributed_type: NO\nmixed_precision: bf16\nnum_processes: 8\n")
    (tmp_path / "show.py").write_text("import os; print(*map(os.getenv, __import__('sys').argv[1:]))")
    settings = (f"accelerate.config_file={tmp_path}/my.yaml", "accelerate.args=['--dynamo_mode=max-autotune']")
    names = ("WORLD_SIZE", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_MODE")
    run = lab("watch", "launcher=accelerate", "world_size=1", *settings, "--", tmp_path / "show.py", *names)
    assert run.passed() and "1 bf16 max-autotune" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher=mpirun", "mpirun.program=no-mpirun"], "apt install openmpi-bin"),
        (["launcher=mpirun", "mpirun.program=true"], "neither Open MPI's nor MPICH's"),
        (["launcher=mpirun", "mpirun.hostfile=missing"], "mpirun.hostfile=missing is not a file"),
        (["launcher=mpirun", "nodes=2"], "Set mpirun.hostfile"),
        (["launcher=torchrun", "nodes=2"], "torchrun.hosts names 0"),
        (["launcher=torchrun", "torchrun.hosts=[a]", "torchrun.remote_shell=[no-ssh]"], "Install openssh-client"),
        (["launcher=torchrun", "torchrun.hosts=['-oProxyCommand']"], "is no host's name"),
        (["launcher=accelerate", "nodes=2"], "uses one host"),
        (["launcher=accelerate", "accelerate.config_file=missing"], "is not a file"),
        (["launcher=accelerate", f"accelerate.config_file={__file__}"], "is no YAML"),
        (["launcher=external"], "no torchrun, srun or mpirun has started this process"),
        (["launcher=slurm", "slurm.time=soon"], "slurm.time=soon is no time limit"),
        (["launcher=slurm", "slurm.options.ntasks=4"], "follows from world_size"),
        (["launcher=slurm", "slurm.partition='a\nreboot'"], "Give one line of text"),
        (["slurm.cpus_per_task=0"], "slurm.cpus_per_task=0 is too small"),
        (["slurm.partiton=a"], "Did you mean slurm.partition?"),
        (["slurm=a"], "slurm is a block"),
    ],
)
def test_refusals(lab, overrides, message):
    outcome = lab(*overrides)
    assert (outcome.code, message in outcome.output) == (2, True), outcome.output


def test_a_missing_slurm_is_named(lab, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = lab("launcher=slurm")
    assert (outcome.code, outcome.result["status"]) == (2, "unsupported")
    assert "sbatch is not installed" in outcome.result["error"]


def test_a_supervisor_that_is_suspended_costs_no_rank_its_life(lab, open_mpi):
    process, run = lab.start("watch", "launcher=mpirun", f"mpirun.program={open_mpi}", "--", RANK_INFO, "stagger")
    wait_for(lambda: run.said(0) and run.said(1))
    process.send_signal(signal.SIGSTOP)
    try:
        wait_for((run.path / "exit_rank0.json").exists, 30)
    finally:
        process.send_signal(signal.SIGCONT)
    run.ended(process).passed()


@pytest.mark.parametrize(
    ("arguments", "variables", "may_leave"),
    [
        ("-x HF_HOME -x HOME -x hostname --mca btl_tcp_if_include foo0 -genv HF_HOME f", {}, False),
        ("-H localhost:4,127.0.0.1 --hostfile here", {}, False),
        ("", {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "a"}, False),
        ("", {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1"}, True),
        ("", {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "a"}, True),
        ("", {"HYDRA_HOST_FILE": "there"}, True),
        ("-H localhost,gpu2:8", {}, True),
        ("--host=gpu2", {}, True),
        ("-f there", {}, True),
        ("--hostfile missing", {}, True),
        ("--mca orte_default_hostfile there", {}, True),
        ("--rankfile here", {}, True),
        ("--map-by rankfile:file=here", {}, True),
    ],
)
def test_only_an_mpirun_that_knows_other_hosts_is_awaited_on_all_interfaces(
    tmp_path, monkeypatch, arguments, variables, may_leave
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").write_text("# gpu2\nlocalhost slots=4\n\n")
    (tmp_path / "there").write_text("localhost:4\n  gpu2:4\n")
    job = SimpleNamespace(env=variables, mpirun=SimpleNamespace(args=arguments.split(), hostfile=None))
    assert _may_leave_this_host(job) == may_leave
