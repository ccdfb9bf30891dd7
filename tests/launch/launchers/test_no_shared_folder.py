"""MPICH's variables on two hosts that share no folder. That launcher gives its ranks no secret."""

import pytest

from harness import TINY_REDUCER, Outcome, start
from netns import ADDRESSES


@pytest.fixture
def start_ranks(hosts, tmp_path):
    def start_both(*variables):
        for node in (0, 1):
            (tmp_path / str(node)).mkdir()
            own = ["-C", tmp_path / str(node), "HOME=.", "TMPDIR=.", f"MASTER_ADDR={ADDRESSES[0]}", *variables]
            own += [f"PMI_RANK={node}", "PMI_SIZE=2", "MPI_LOCALRANKID=0", "MPI_LOCALNRANKS=1"]
            arguments = ("hydra.run.dir=run", "device=cpu", "steps=2", *TINY_REDUCER)
            processes.append(start(*arguments, prefix=[*hosts.on(node), "env", *own]))
        return Outcome(0, "", tmp_path / "0" / "run"), processes

    processes = []
    yield start_both
    for process in processes:
        process.terminate()
        process.wait(30)


def test_the_key_passes_through_the_store_on_the_users_port(start_ranks):
    run, processes = start_ranks("MASTER_PORT=29511")
    for process in processes:
        run.ended(process, 180).passed()
    assert run.json("env_rank1.json")["variables"]["MASTER_PORT"] == "29511"


def test_without_a_way_for_the_key_a_rank_names_the_variable(start_ranks):
    run, processes = start_ranks()
    assert run.ended(processes[1], 60).code == 2
    assert "cannot learn the job's key" in run.output and "DDP_LAB_KEY" in run.output
