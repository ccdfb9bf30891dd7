import os
import socket

import pytest
import torch

from ddp_lab.core.network import own_addresses
from harness import TINY_REDUCER, Outcome, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("has_local_rank", [False, True])
def test_ranks_started_by_hand_take_the_hosts_gpus_in_turn(tmp_path, has_local_rank):
    with socket.create_server(("", 0)) as listener:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": own_addresses()[0], "MASTER_PORT": str(listener.getsockname()[1])}
    run, processes = Outcome(0, "", tmp_path / "run"), []
    for rank in "01":
        variables = shared | {"RANK": rank} | ({"LOCAL_RANK": rank} if has_local_rank else {})
        arguments = (f"hydra.run.dir={run.path}", "device=cuda", "steps=2", *TINY_REDUCER)
        processes.append(start(*arguments, env=os.environ | variables))
    for process in processes:
        run.ended(process).passed()
    found = [run.json(f"env_rank{rank}.json") for rank in (0, 1)]
    assert [(env["local_rank"], env["local_world_size"], env["device"], env["backend"]) for env in found] == [
        (rank, 2, f"cuda:{rank % torch.cuda.device_count()}", "nccl") for rank in (0, 1)
    ]
