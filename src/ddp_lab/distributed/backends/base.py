"""What a backend is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ddp_lab.core.job import Job
    from ddp_lab.core.rank_info import RankInfo

RUN_ID_VARIABLE = "DDP_LAB_RUN_ID"  # tells the attempts apart where the user's launcher restarts the ranks


class Backend(ABC):
    def check(self, job: Job) -> None:  # noqa: B027
        """Raise InvalidInput for a job that this backend could run on no machine."""

    @abstractmethod
    def join(self, job: Job, info: RankInfo, device: torch.device) -> torch.distributed.Store:
        """Make the default process group, and return its store. Raises Unsupported."""

    # The rest is called after `join`.

    def name_in_use(self) -> str:
        """What the result calls the backend."""
        import torch.distributed as dist

        return dist.get_backend()

    def versions(self) -> Mapping[str, str]:
        """Of the libraries that it loaded, for env_rank{r}.json."""
        return {}

    def choices(self, device: torch.device) -> Mapping[str, str]:
        """What it has chosen, for the result's `info`."""
        return {}

    def largest_count(self) -> int | None:
        """The most elements that one collective can take, if there is a limit."""
        return None

    def leave(self) -> None:
        """Destroy the process groups. Only a rank that ran its workload to the end does."""
        import torch.distributed as dist

        dist.destroy_process_group()
