"""Which ranks share a host, where no launcher has said so: ranks started by hand ask each other."""

import os
import socket
from collections.abc import Callable, Sequence

from ddp_lab.core.job import Job
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.distributed.backends.builtin import exchange, meet
from ddp_lab.distributed.machine import threads_per_rank

_stores: list[object] = []  # rank 0's server stops when its store is collected


def complete_rank_info(job: Job, on_meeting: Callable[[int, str], None]) -> RankInfo:
    """Adds what is missing to this process's variables. `on_meeting` gets the world size and the store's address."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if "LOCAL_WORLD_SIZE" not in os.environ:
        alone = RankInfo(rank, world_size, 0, 1)
        on_meeting(world_size, f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")
        _stores.append(store := meet(job, alone))
        found = host_variables(exchange(store, "host", alone, socket.gethostname()), rank)
        for name, number in (found | {"OMP_NUM_THREADS": threads_per_rank(found["LOCAL_WORLD_SIZE"])}).items():
            os.environ.setdefault(name, str(number))
    return RankInfo(rank, world_size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))


def host_variables(hosts: Sequence[str], rank: int) -> dict[str, int]:
    """torchrun's variables for one rank, from every rank's host."""
    own, nodes = hosts[rank], list(dict.fromkeys(hosts))
    return {
        "LOCAL_RANK": hosts[:rank].count(own),
        "LOCAL_WORLD_SIZE": hosts.count(own),
        "GROUP_RANK": nodes.index(own),
        "GROUP_WORLD_SIZE": len(nodes),
    }
