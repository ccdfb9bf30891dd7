from collections.abc import Sequence

from ddp_lab.hooks import Hooks
from ddp_lab.job import Job


class NoFault:
    def check(self, job: Job) -> None:
        pass

    def hooks(self, rank: int) -> Sequence[Hooks]:
        return ()
