"""The backends that come with torch."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.distributed.backends.base import RUN_ID_VARIABLE, Backend
from ddp_lab.distributed.backends.loopback import meet_on_loopback

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job


class Gloo(Backend):
    def join(self, job: Job, info: RankInfo, device: torch.device) -> torch.distributed.Store:
        return _init_process_group("gloo", meet(job, info), job, info)


class Nccl(Backend):
    def check(self, job: Job) -> None:
        if job.device == "cpu":
            raise InvalidInput("backend=nccl needs a GPU, but device=cpu. Use backend=gloo or device=cuda.")

    def join(self, job: Job, info: RankInfo, device: torch.device) -> torch.distributed.Store:
        import torch

        if device.type != "cuda" or not torch.distributed.is_nccl_available():
            raise Unsupported(
                f"backend=nccl needs a GPU and a CUDA build of torch, and torch {torch.__version__} "
                "finds none here. Use backend=gloo or backend=auto."
            )
        store = meet(job, info)
        if _shares_a_gpu(store, info, device):
            pose_as_a_host(info)
        return _init_process_group("nccl", store, job, info, device_id=device)


class Auto(Backend):
    """NCCL on GPUs, gloo on CPUs."""

    def join(self, job: Job, info: RankInfo, device: torch.device) -> torch.distributed.Store:
        return (Nccl() if device.type == "cuda" else Gloo()).join(job, info, device)


def pose_as_a_host(info: RankInfo) -> None:
    """NCCL refuses two ranks of one host on one GPU."""
    os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-rank{info.rank}")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _shares_a_gpu(store: torch.distributed.Store, info: RankInfo, device: torch.device) -> bool:
    """Whether any two ranks do. All get one answer, since NCCL cannot connect ranks of which only some use InfiniBand.

    Seeing fewer GPUs than ranks proves nothing: with `srun --gpus-per-task`, each rank sees only its own.
    """
    import torch

    own = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    return len(set(exchange(store, "gpu", info, own))) < info.world_size


def exchange(store: torch.distributed.Store, topic: str, info: RankInfo, value: str) -> list[str]:
    """Every rank's value, before there is a process group."""
    keys = [f"{topic}/{rank}" for rank in range(info.world_size)]
    store.set(keys[info.rank], value)
    return [found.decode() for found in store.multi_get(keys)]


def timeout_of(job: Job) -> timedelta:
    return timedelta(minutes=30) if job.timeout_s is None else timedelta(seconds=job.timeout_s)


def meet(job: Job, info: RankInfo) -> torch.distributed.Store:
    """The store at MASTER_ADDR and MASTER_PORT."""
    import torch.distributed as dist

    meet_on_loopback(info.rank, timeout_of(job))
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout_of(job)))
    # torchrun's store outlives the ranks, so it holds keys of its own and those of an earlier attempt.
    return dist.PrefixStore(f"ddp_lab/{os.environ.get(RUN_ID_VARIABLE, '')}", store)


def _init_process_group(
    name: str, store: torch.distributed.Store, job: Job, info: RankInfo, **options: Any
) -> torch.distributed.Store:
    import torch.distributed as dist

    if job.timeout_s is not None:
        options["timeout"] = timeout_of(job)
    dist.init_process_group(name, store=store, rank=info.rank, world_size=info.world_size, **options)
    return store
