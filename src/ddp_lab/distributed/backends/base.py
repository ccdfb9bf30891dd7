"""What a backend is, and where a rank stands in its world."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job
    from ddp_lab.training.context import Context
    from ddp_lab.training.hooks import Hooks

RUN_ID_VARIABLE = "DDP_LAB_RUN_ID"  # tells the attempts apart where the user's launcher restarts the ranks


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> Place:
        return cls(*(int(environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


class Backend(ABC):
    def check(self, job: Job) -> None:  # noqa: B027
        """Raise InvalidInput for a job that this backend could run on no machine."""

    @abstractmethod
    def join(self, job: Job, place: Place, device: torch.device) -> torch.distributed.Store:
        """Make the default process group, and return its store. Raises Unsupported."""

    # The rest is called after `join`.

    def name_in_use(self) -> str:
        """What the result calls the backend."""
        import torch.distributed as dist

        return dist.get_backend()

    def versions(self) -> Mapping[str, str]:
        """Of the libraries that it loaded, for env_rank{r}.json."""
        return {}

    def attach(self, ctx: Context) -> Sequence[Hooks]:
        """Add to the result what it chose, and return what must listen to the workload."""
        return ()

    def leave(self) -> None:
        """Destroy the process groups. Only a rank that ran its workload to the end does."""
        import torch.distributed as dist

        dist.destroy_process_group()
