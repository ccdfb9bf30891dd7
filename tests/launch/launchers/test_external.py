"""Ranks that the user's own launcher started."""

import os
import signal
import socket

import pytest

from ddp_lab.cli.as_rank import recognise
from ddp_lab.core.rank_info import RankInfo, find_rank_info
from ddp_lab.launch.launchers.meeting import first_of_nodelist
from harness import RANK_INFO, TINY_REDUCER, Outcome, start, wait_for

BY_HAND = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
TORCHRUN = BY_HAND | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
BATCH = {"SLURM_NTASKS": "5", "SLURM_PROCID": "4", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"}
SRUN = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}


@pytest.mark.parametrize(
    ("environ", "info"),
    [
        ({}, None),
        (BATCH, None),
        (SRUN, RankInfo(4, 5, 0, 1, "srun", (2, 3))),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, None),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, None),
        (SRUN | {"PMI_RANK": "4", "PMI_SIZE": "5"}, RankInfo(4, 5, 0, 1, "srun", (2, 3))),
        (SRUN | OPEN_MPI, RankInfo(3, 4, 1, 2, "mpirun")),
        (SRUN | OPEN_MPI | TORCHRUN, RankInfo(5, 8, 1, 4)),
        (
            OPEN_MPI | {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "a", "MASTER_PORT": "1"},
            RankInfo(3, 4, 1, 2),
        ),
        (BY_HAND, RankInfo(5, 8, 0, 1, is_guessed=True)),
        (BY_HAND | {"LOCAL_WORLD_SIZE": "4"}, RankInfo(5, 8, 1, 4)),
        (BY_HAND | {"MASTER_ADDR": "127.0.1.1"}, RankInfo(5, 8, 5, 8)),
        (BY_HAND | {"LOCAL_WORLD_SIZE": "0"}, None),
        ({"RANK": "0", "WORLD_SIZE": "2"}, None),
        (TORCHRUN | {"RANK": "captain"}, None),
    ],
)
def test_rank_info(environ, info):
    assert find_rank_info(environ) == info


def test_a_typed_launcher_has_the_last_word(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert [bool(recognise(typed)) for typed in ([], ["launcher=external"], ["launcher=local"])] == [True, True, False]


def test_first_of_nodelist():
    lists = ("n1", "a,b", "gpu[07-09,12],cpu1", "r[1,3]n[01-04]")
    assert list(map(first_of_nodelist, lists)) == ["n1", "a", "gpu07", "r1n01"]


def by_hand(rank, port, *arguments, verb=("watch",)):
    variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables["TORCHELASTIC_RESTART_COUNT"] = rank  # as when a node joins an elastic job
    return start(*verb, *arguments, env=os.environ | {name: str(value) for name, value in variables.items()})


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_rank_0s_folder_and_config_count_and_each_script_keeps_its_status(tmp_path, port):
    own = [(f"hydra.run.dir={tmp_path}/{rank}", f"env.WORD=of {rank}", "env.MY_TOKEN=a-long-secret") for rank in (0, 1)]
    processes = [by_hand(rank, port, *own[rank], "--", RANK_INFO, "fail") for rank in (1, 0)]
    runs = [Outcome(0, "", tmp_path / "0").ended(process) for process in processes]
    assert ([run.code for run in runs], os.listdir(tmp_path)) == ([1, 0], ["0"])
    assert {(info["WORD"], info["token"][::-1]) for info in runs[0].rank_infos()} == {("of 0", "a-long-secret")}
    assert runs[0].first_finding("kind", "ranks") == ("crash", [1])


def test_the_rank_that_is_there_names_the_one_that_is_not(tmp_path, port):
    processes = [
        by_hand(rank, port + rank, f"hydra.run.dir={tmp_path}/{rank}", "timeout_s=1", *TINY_REDUCER, verb=())
        for rank in (0, 1)
    ]
    for rank, process in enumerate(processes):
        run = Outcome(0, "", tmp_path / str(rank)).ended(process)
        assert (run.code, *run.first_finding("kind", "ranks")) == (1, "rendezvous_failure", [1 - rank])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["seed=1,2", "-m"], "A sweep cannot run inside mpirun"), (["world_size=4"], "but mpirun has started 2")],
)
def test_a_refusal_is_said_once(lab, mpich, overrides, message):
    process, run = lab.start(*overrides, prefix=(mpich, "-n", "2"))
    assert (run.ended(process).code, run.output.count(message), run.path.exists()) == (2, 1, False)


def test_ctrl_c_on_the_users_mpirun_still_gives_a_result(lab, open_mpi):
    process, run = lab.start("watch", "--", RANK_INFO, "linger", prefix=(open_mpi, "-n", "2", "--oversubscribe"))
    try:
        wait_for(lambda: run.said(0) and run.said(1))
    finally:
        process.send_signal(signal.SIGINT)
    run.ended(process)
    assert wait_for(lambda: run.result, 15)["status"] == "interrupted"


def test_two_jobs_with_one_command_line_keep_their_own_ranks(tmp_path, mpich):
    command = ("watch", "hydra.run.dir=run", "--", RANK_INFO)
    for word in "ab":
        (tmp_path / word).mkdir()
    jobs = {
        word: start(*command, prefix=(mpich, "-n", "2"), cwd=tmp_path / word, env=os.environ | {"WORD": word})
        for word in "ab"
    }
    for word, process in jobs.items():
        run = Outcome(0, "", tmp_path / word / "run").ended(process)
        assert [info["WORD"] for info in run.rank_infos()] == [word] * 2
