"""Ranks that arrive in their own time: on a node with a slow prolog, or started by hand."""

from harness import SPECIMENS, Outcome, start
from netns import ADDRESSES


def test_a_node_with_a_long_prolog_is_waited_for(lab, slurm, tmp_path):
    until_supervised = f"until [ -e {tmp_path}/run0/contact.json ]; do sleep 0.1; done"
    (tmp_path / "prolog").write_text(f'#!/bin/sh\n[ "$SLURMD_NODENAME" = n1 ] && exit\n{until_supervised}\nsleep 12\n')
    (tmp_path / "prolog").chmod(0o755)
    late = ("launcher=slurm", "nodes=2", f"slurm.srun_args=['--task-prolog={tmp_path}/prolog']")
    run = lab(*SPECIMENS, "workload=inspector", *late, "hang_timeout_s=5").passed()
    assert run.json("supervisor.json")["wall_s"] > 12


def test_ranks_started_by_hand_find_which_of_them_share_a_host(hosts, tmp_path):
    run, processes = Outcome(0, "", tmp_path / "run"), []
    for rank, node in enumerate((0, 1, 0)):
        variables = [f"RANK={rank}", "WORLD_SIZE=3", f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29500"]
        variables += ["LOCAL_RANK=3"] if node else []
        arguments = (*SPECIMENS, f"hydra.run.dir={run.path}", "device=cpu", "workload=inspector")
        processes.append(start(*arguments, prefix=[*hosts.on(node), "env", "-u", "OMP_NUM_THREADS", *variables]))
    for process in processes:
        run.ended(process, 180).passed()
    found = [run.json(f"env_rank{rank}.json") for rank in range(3)]
    assert [(env["local_rank"], env["local_world_size"]) for env in found] == [(0, 2), (3, 1), (1, 2)]
    assert found[0]["threads"] == max(1, found[0]["cores"] // 2)
