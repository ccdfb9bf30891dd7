"""backend=mpi: torch's own MPI backend where torch was built with it, and else a process group over mpi4py."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.core.schema import setting
from ddp_lab.distributed.backends.base import Backend
from ddp_lab.distributed.backends.builtin import meet, timeout_of
from ddp_lab.distributed.backends.mpi import library, native
from ddp_lab.distributed.backends.mpi.library import MAX_COUNT

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job

_LAUNCHERS_WITHOUT_MPI = ("local", "torchrun", "accelerate")
_INSTALL = "Install mpi4py for the ranks' Python: pip install mpi4py"


@dataclass(frozen=True)
class Mpi(Backend):
    implementation: Literal["auto", "native", "mpi4py"] = setting(
        "auto", "native is torch's own; auto takes that where it exists and can run the job, and else mpi4py."
    )
    cuda_aware: bool | None = setting(
        None, "mpi4py: true gives MPI the GPU's memory, false copies through the host; null asks the library."
    )
    max_count: int = setting(
        MAX_COUNT, "The largest count in one MPI call. mpi4py splits what is larger.", at_least=16, at_most=MAX_COUNT
    )
    shared_memory: bool = setting(
        True, "mpi4py: up to 8 ranks on one host all-reduce large tensors in shared memory; false leaves it to MPI."
    )

    def check(self, job: Job) -> None:
        if job.launcher.name in _LAUNCHERS_WITHOUT_MPI and job.world_size > 1:
            raise InvalidInput(
                f"backend=mpi needs ranks that an MPI launcher started, and launcher={job.launcher.name} is none. "
                "Use launcher=mpirun, or another backend."
            )
        if self.implementation == "native" and (obstacle := native.obstacle(job)):
            raise InvalidInput(f"{obstacle} Use backend.implementation=mpi4py.")

    def join(self, job: Job, info: RankInfo, device: torch.device) -> torch.distributed.Store:
        is_native = self._is_native(job)
        library.require_launcher(info, os.environ)
        if not is_native:
            library.load(os.environ)
        # MPI_Init waits for an absent rank without limit, so the ranks first meet in a store, which has a timeout.
        store = meet(job, info)
        if is_native:
            native.join(info, device)
        else:
            from ddp_lab.distributed.backends.mpi import world

            world.join(info, device, store, timeout_of(job), self.max_count, self.cuda_aware, self.shared_memory)
        return store

    def name_in_use(self) -> str:
        return "mpi"

    def versions(self) -> Mapping[str, str]:
        return {"mpi": library.version(_loaded())}

    def choices(self, device: torch.device) -> Mapping[str, str]:
        is_native = native.is_in_use()
        chosen = {"mpi_implementation": "native" if is_native else "mpi4py", "mpi_library": self.versions()["mpi"]}
        if device.type == "cuda":
            is_direct = is_native or library.is_cuda_aware(self.cuda_aware)
            chosen["mpi_gpu_tensors"] = "directly" if is_direct else "through pinned host memory"
        return chosen

    def largest_count(self) -> int | None:
        return self.max_count if native.is_in_use() else None

    def leave(self) -> None:
        loaded = _loaded()
        super().leave()
        loaded.MPI_Finalize()  # both implementations leave it to C's exit handlers, which a rank does not run

    def _is_native(self, job: Job) -> bool:
        import torch

        has_native, has_mpi4py = torch.distributed.is_mpi_available(), importlib.util.find_spec("mpi4py") is not None
        if self.implementation == "native" and not has_native:
            raise Unsupported(
                f"backend.implementation=native needs a torch built with MPI, and torch {torch.__version__} was not. "
                "Use backend.implementation=mpi4py."
            )
        if self.implementation == "native":
            return True
        obstacle = native.obstacle(job)
        if self.implementation == "auto" and has_native and not obstacle:
            return True
        if has_mpi4py:
            return False
        if self.implementation == "mpi4py":
            raise Unsupported(f"backend.implementation=mpi4py, but mpi4py is missing. {_INSTALL}")
        reason = obstacle if has_native else f"torch {torch.__version__} was built without MPI."
        raise Unsupported(f"backend=mpi cannot run here. {reason} {_INSTALL}")


def _loaded() -> library.Library:
    return native.linked_library() if native.is_in_use() else library.linked_library()
