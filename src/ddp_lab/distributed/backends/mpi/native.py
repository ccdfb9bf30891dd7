"""torch's own MPI backend, and the jobs that it cannot run."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.distributed.backends.mpi import library

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job


def obstacle(job: Job) -> str | None:
    """Why it cannot run this job, as far as the config shows."""
    if job.precision.build().parameters != "float32":
        cause = f"precision={job.precision.name}"
    elif job.comm_hook in ("fp16", "bf16"):
        cause = f"comm_hook={job.comm_hook}"
    else:
        return None
    return f"{cause} sends 16-bit floats, and torch's own MPI backend has no type for them."


def join(info: RankInfo, device: torch.device) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("mpi")
    library.require_world(info, dist.get_rank(), dist.get_world_size(), linked_library())
    if device.type == "cuda":
        try:
            dist.all_reduce(torch.zeros(1, device=device))
        except RuntimeError as error:
            raise Unsupported(
                f"torch's own MPI backend cannot send a GPU's tensors here: {str(error).splitlines()[0]}. "
                "Use backend.implementation=mpi4py, which copies them through the host."
            ) from None


def is_in_use() -> bool:
    import torch.distributed as dist

    return dist.get_backend() == "mpi"


def linked_library() -> library.Library:
    import torch._C

    return ctypes.CDLL(torch._C.__file__)
