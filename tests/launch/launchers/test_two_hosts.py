"""Two hosts in network namespaces. The second has a disk of its own where a test says so."""

import json
import os
import shlex
import signal
import sys

import pytest

from harness import RANK_INFO, SUMS, TINY_REDUCER, Lab, Outcome, call, start, wait_for
from netns import ADDRESSES, INTERFACE


@pytest.fixture
def disks(tmp_path):
    """Where runs land, and what the second host sees there instead."""
    for name in ("runs", "second"):
        (tmp_path / name).mkdir()
    return tmp_path / "runs", tmp_path / "second"


@pytest.fixture
def remote_shell(hosts, disks, tmp_path):
    """As ssh, it runs a line of shell on the second host, with none of the caller's variables."""
    path = tmp_path / "reach"
    path.write_text(
        f'#!/bin/sh\ncase "$1" in {hosts.names[1]}|{ADDRESSES[1]}) ;; *) echo "$1: no route" >&2; exit 255;; esac\n'
        f'shift\ncd /\nexec env -i PATH="$PATH" HOME=/root {shlex.join(hosts.on(1, disks))} sh -c "$*"\n'
    )
    path.chmod(0o755)
    return path


def across(hosts, remote_shell, second=None):
    names = f"torchrun.hosts=[{hosts.names[0]},{second or hosts.names[1]}]"
    return "launcher=torchrun", "nodes=2", names, f"torchrun.remote_shell=[{remote_shell}]"


def test_collectives_measures_the_link_and_all_files_come_home(hosts, disks, remote_shell):
    hosts.limit(megabits_per_s=80)
    sizes = ("workload=collectives", "workload.op=all_reduce", "workload.min_bytes=1M", "workload.max_bytes=2M")
    options = {"prefix": hosts.on(0), "env": os.environ | {"NCCL_ALGO": "Tree"}}
    process, run = Lab(disks[0]).start(*across(hosts, remote_shell), *sizes, "steps=3", **options)
    run.ended(process).passed()
    assert [run.json(f"env_rank{rank}.json")["variables"].get("NCCL_ALGO") for rank in (0, 1)] == ["Tree"] * 2
    assert 0.005 < run.result["tables"]["collectives"][-1]["busbw_gbps"] <= 0.0102  # 80 Mbit/s are 0.01 GB/s
    assert [run.json(f"env_rank{rank}.json")["host"] for rank in (0, 1)] == list(hosts.names)
    kept = disks[1] / run.path.name
    theirs = [path.relative_to(kept) for path in kept.rglob("*rank1.*")]
    assert len(theirs) >= 6 and not (kept / "env_rank0.json").exists()
    assert [name for name in theirs if (run.path / name).read_bytes() != (kept / name).read_bytes()] == []


def test_open_mpi_reaches_the_host_in_its_hostfile(hosts, disks, remote_shell, open_mpi, tmp_path):
    (tmp_path / "hosts").write_text("\n".join(ADDRESSES) + "\n")
    mpirun = ("launcher=mpirun", f"mpirun.program={open_mpi}", f"mpirun.hostfile={tmp_path}/hosts")
    sizes = ("nodes=2", "world_size=4", f"env.OMPI_MCA_plm_rsh_agent={remote_shell}", "env.MY_TOKEN=a-long-secret")
    process, run = Lab(disks[0]).start("watch", *mpirun, *sizes, "--", RANK_INFO, prefix=hosts.on(0))
    infos = run.ended(process).passed().rank_infos()
    assert [(info["LOCAL_RANK"], info["GROUP_RANK"]) for info in infos] == [
        ("0", "0"),
        ("1", "0"),
        ("0", "1"),
        ("1", "1"),
    ]
    assert {(info["MASTER_ADDR"], info["token"][::-1]) for info in infos} == {(ADDRESSES[0], "a-long-secret")}


def test_a_node_that_never_starts_is_named(hosts, disks, remote_shell):
    process, run = Lab(disks[0]).start(*across(hosts, remote_shell, "gone"), "world_size=4", prefix=hosts.on(0))
    assert run.ended(process, 60).first_finding("kind", "ranks", "hosts") == ("rendezvous_failure", [2, 3], ["gone"])
    assert "gone: no route" in call("diagnose", run.path)[1]


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_cut_link_is_a_transport_stall(hosts, disks, is_shared):
    hosts.limit(megabits_per_s=80)  # so that the ranks are nearly always inside a collective
    run, processes = Outcome(0, "", disks[0] / "run"), []
    for rank in (0, 1):
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        arguments = (f"hydra.run.dir={run.path}", "hang_timeout_s=6", f"env.GLOO_SOCKET_IFNAME={INTERFACE}")
        prefix = hosts.on(rank, disks if rank and not is_shared else ())
        processes.append(start("watch", *arguments, "--", SUMS, 10**6, prefix=prefix, env=os.environ | variables))
    try:
        wait_for(lambda: "sum 2" in run.said(1))
    finally:
        hosts.cut()
    assert [run.ended(process, 60).code for process in processes] == [-signal.SIGTERM] * 2
    assert run.first_finding("kind", "ranks", "cause") == ("transport_stall", [], None if is_shared else "contact_lost")
    if not is_shared:
        (finding,) = json.loads(call("diagnose", disks[1] / "run", run.path, "--format", "json")[1])["findings"][:1]
        assert (finding["kind"], finding["cause"]) == ("transport_stall", None)
        assert finding["message"].startswith("All ranks entered the all_reduce")


def alone(hosts, node, disks):
    """What to put before a command so that the second host shares no folder with the first."""
    folder = disks[0]
    return [*hosts.on(node, disks if node else ()), "env", "-C", str(folder), f"HOME={folder}", f"TMPDIR={folder}"]


@pytest.mark.parametrize("launcher", ["torchrun", "by hand"])
def test_the_key_reaches_a_host_that_shares_no_folder_through_torchs_store(hosts, disks, launcher):
    run, processes = Outcome(0, "", disks[0] / "run"), []
    for node in (0, 1):
        if launcher == "torchrun":
            sizes = ("--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", "--no-python")
            starter = [sys.executable, "-m", "torch.distributed.run", *sizes]
        else:
            starter = ["env", f"RANK={node}", "WORLD_SIZE=2", f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29500"]
        arguments = (f"hydra.run.dir={run.path}", "device=cpu", "steps=2", *TINY_REDUCER)
        processes.append(start(*arguments, prefix=[*alone(hosts, node, disks), *starter]))
    for process in processes:
        run.ended(process, 180).passed()
    assert [run.json(f"env_rank{rank}.json")["host"] for rank in (0, 1)] == list(hosts.names)
    assert not [note for disk in disks for note in disk.glob(".ddp_lab-*")]
