"""What a backend is, and where a rank stands in its world."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ddp_lab.job import Job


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
