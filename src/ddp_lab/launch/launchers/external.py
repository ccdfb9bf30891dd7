"""launcher=external: the user's own torchrun, srun or mpirun has started the ranks. launch/external.py joins them."""

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.launch.launchers.base import Launch, Launcher, Ranks


class External(Launcher):
    spans_hosts = True

    def check(self, job: Job) -> None:
        pass  # each node checks its own interpreter

    def start(self, launch: Launch) -> Ranks:
        raise InvalidInput(
            "launcher=external, but no torchrun, srun or mpirun has started this process as a rank. "
            "Put one in front, as in `srun python -m ddp_lab ...`, or use launcher=local."
        )
