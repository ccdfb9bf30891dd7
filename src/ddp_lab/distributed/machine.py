"""What a rank runs on: its cores, its device, and the description of both in env_rank{r}.json."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddp_lab.core import VERSION
from ddp_lab.core.errors import Unsupported
from ddp_lab.core.network import SETTING_PREFIXES
from ddp_lab.core.secret_patterns import is_secret_name
from ddp_lab.core.secrets import Secrets
from ddp_lab.core.source_hashes import describe_code

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.rank_info import RankInfo

# Only these variables are recorded: the rest of an environment may hold anything.
_RECORDED_NAMES = {
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "GROUP_RANK",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "RANK",
    "WORLD_SIZE",
}
_RECORDED_PREFIXES = (*SETTING_PREFIXES, "PYTORCH_")
# Their versions are recorded, if the job has imported them.
_LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "torchao", "torchdata", "triton", "numpy", "mpi4py"),
    *("transformers", "datasets", "tokenizers", "accelerate", "peft", "trl", "diffusers", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "megatron.core", "torchtitan", "torchtune"),
    *("flash_attn", "xformers", "bitsandbytes", "transformer_engine"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    root = Path("/sys/fs/cgroup")
    limits = [[root / "cpu.max"], [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        limits += [[root / group / "cpu.max"] for group in (own, *own.parents)]
    for files in limits:
        with suppress(OSError, ValueError):  # "max" means no quota
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def threads_per_rank(ranks_on_host: int) -> int:
    return max(1, usable_cores() // ranks_on_host)


def keep_freed_memory() -> None:
    """Have glibc reuse what a step frees.

    It would else hand some of that back and fault it in again at each step. How much depends on the heap's layout,
    which differs from run to run, and so would the step time.
    """
    if not {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # as high as glibc would raise it by itself
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def select_device(wanted: str, local_rank: int) -> torch.device:
    """This rank's device, made current. With more ranks than GPUs, ranks share them in turn."""
    import torch

    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        remedy = _remedy_for_no_gpu(torch.version.cuda, torch.version.hip)
        raise Unsupported(
            f"device=cuda, but torch {torch.__version__} finds no GPU here. {remedy}, or use device=cpu backend=auto."
        )
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _remedy_for_no_gpu(cuda: str | None, hip: str | None) -> str:
    if not cuda and not hip:
        return "Install a CUDA build of torch"
    tool, toolkit = ("nvidia-smi", f"CUDA {cuda}") if cuda else ("rocm-smi", f"HIP {hip}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = "a GPU" if visible is None else f"a GPU within CUDA_VISIBLE_DEVICES={visible!r}"
    return f"Check that `{tool}` shows {gpu} and a driver for {toolkit}"


def describe(info: RankInfo, device: torch.device, *, launcher: str, backend: str | None) -> dict[str, Any]:
    import torch

    versions = {"python": platform.python_version(), "ddp_lab": VERSION}
    for name in _LIBRARIES:
        module = sys.modules.get(name)
        is_deferred = type(module).__module__ == "importlib.util"  # by LazyLoader: asking would import it
        if not is_deferred and (version := getattr(module, "__version__", None)):
            versions[name] = str(version)
    hardware = {"device_name": _processor_name(), "device_id": None}
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        hardware = {"device_name": properties.name, "device_id": str(properties.uuid)}
        versions["cuda"] = str(torch.version.cuda)
        if driver := _driver_version():
            versions["driver"] = driver
        if torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if (name in _RECORDED_NAMES or name.startswith(_RECORDED_PREFIXES)) and not is_secret_name(name)
    }
    return {
        "rank": info.rank,
        "local_rank": info.local_rank,
        "world_size": info.world_size,
        "local_world_size": info.local_world_size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": str(device),
        **hardware,
        "cores": usable_cores(),
        "cpu_affinity": sorted(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "launcher": launcher,
        "backend": backend,
        "versions": versions,
        "variables": Secrets(os.environ).hide(variables),
        "code": describe_code() if info.rank == 0 else None,
    }


@functools.cache
def _driver_version() -> str | None:
    """The NVIDIA driver's, from the management library that comes with it."""
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
        return text.value.decode() or None
    return None


def _processor_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
