"""Starts MPI through mpi4py, and makes MpiGroup the backend of the default group and of its subgroups."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.distributed.backends.mpi import library
from ddp_lab.distributed.backends.mpi.group import NAME, MpiGroup
from ddp_lab.distributed.backends.mpi.staging import Staging


def join(
    info: RankInfo,
    device: torch.device,
    store: dist.Store,
    timeout: timedelta,
    max_count: int,
    cuda_aware: bool | None,
    shared_memory: bool,
) -> None:
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    world = MPI.COMM_WORLD
    library.require_world(info, world.rank, world.size, library.linked_library())
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise Unsupported(
            f"backend=mpi reduces on a thread of its own, but {library.version(library.linked_library())} was built "
            "without MPI_THREAD_MULTIPLE. Use a build that has it, or another backend."
        )
    staging = Staging(library.is_cuda_aware(cuda_aware))
    # Where MPI can reduce in the GPUs' memory, a window on the host would be a detour. All ranks must decide alike.
    shared_memory = world.allreduce(shared_memory and not (staging.cuda_aware and device.type == "cuda"), MPI.LAND)

    def create(options: Any, _backend_options: object) -> MpiGroup:
        # torch calls this on the members only, so it cannot be a Split, which needs all ranks.
        members = options.global_ranks_in_group
        comm = world.Create_group(world.group.Incl(members)) if members else world.Dup()
        # Freeing a window waits for all its ranks, and only the default group is sure to be destroyed by all at once.
        has_window = shared_memory and not members
        return MpiGroup(comm, options.store, options.timeout.total_seconds(), staging, max_count, has_window)

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(NAME, store=store, rank=info.rank, world_size=info.world_size, timeout=timeout)
