"""What a workload is. Its constructor's arguments are its config keys, under `workload.`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from ddp_lab.training.recipe import Recipe

if TYPE_CHECKING:
    from ddp_lab.core.job import Job
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.training.context import Context


class Workload(ABC):
    """Anything that runs on every rank of a process group."""

    preload: ClassVar[tuple[str, ...]] = ("ddp_lab.launch.runner",)
    """Slow imports that the local launcher does once for a sweep, with those of the base classes.

    They must not touch CUDA or start threads.
    """

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise InvalidInput if this job makes no sense. Runs in the parent, before any rank starts."""

    def before_joining(self, files: RankFiles) -> None:  # noqa: B027
        """Internal: set the variables that a backend reads only once."""

    @abstractmethod
    def run(self, ctx: Context) -> None:
        """Do this rank's work. The process group exists, and the device is selected."""


class Program(Workload):
    """Internal: a workload that is a Python program of its own, and makes its process group itself."""

    @abstractmethod
    def arguments(self, job: Job) -> list[str]:
        """What to start a fresh interpreter with on every rank."""

    def run(self, ctx: Context) -> None:
        raise TypeError("a Program is started in the runner's place")


def modules_to_preload(workload: type) -> tuple[str, ...]:
    if issubclass(workload, Program):
        return ()
    return tuple(module for base in reversed(workload.__mro__) for module in vars(base).get("preload", ()))


class TrainingWorkload(Recipe, Workload):
    """A workload that hands its recipe to the lab's training loop."""

    preload: ClassVar[tuple[str, ...]] = (
        "torch._dynamo",
        *(f"ddp_lab.training.{name}" for name in ("session", "precision", "faults.base", "strategies.ddp")),
    )

    def run(self, ctx: Context) -> None:
        from ddp_lab.training.session import train

        train(self, ctx)
