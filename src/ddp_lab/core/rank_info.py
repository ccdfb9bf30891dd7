"""Which rank of how many a process is, read from the variables of torchrun, mpirun or srun."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ddp_lab.core.network import is_loopback

_LAST_REAL_STEP = 0xFFFFFFF0  # the batch script's and salloc's shells have step numbers above this
_IDENTITY = {
    # Not TORCHELASTIC_RESTART_COUNT: each node's torchrun counts only the failures that it saw itself.
    "torchrun": ("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
    "mpirun": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "srun": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}
MPI_NAMES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    starter: Literal["torchrun", "mpirun", "srun"] = "torchrun"  # whose variables these numbers come from
    known_node: tuple[int, int] | None = None  # which of how many, where the launcher says so
    is_guessed: bool = False  # started by hand: nothing says which other ranks are on this host

    @property
    def node(self) -> int:
        return self.known_node[0] if self.known_node else self.rank // self.local_world_size

    @property
    def nodes(self) -> int:
        return self.known_node[1] if self.known_node else -(-self.world_size // self.local_world_size)

    def identity(self, environ: Mapping[str, str]) -> str:
        """The launcher's name for the job: the same on all ranks, and no secret."""
        return " ".join([str(self.world_size), *(environ.get(name, "") for name in _IDENTITY[self.starter])])

    def variables(self, *, guess: bool = True) -> dict[str, str]:
        """What torchrun would set, since libraries look for more than RANK and WORLD_SIZE.

        Without `guess`, those that only the other ranks can tell are left out, for backends/placement.py to find.
        """
        on_host = {
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_RANK": self.node,
            "GROUP_WORLD_SIZE": self.nodes,
        }
        numbers = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.world_size),
            **(on_host if guess or not self.is_guessed else {}),
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        return {"ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "ddp_lab", **{k: str(v) for k, v in numbers.items()}}


def find_rank_info(environ: Mapping[str, str]) -> RankInfo | None:
    """Launchers nest, as in `srun torchrun`, and the innermost one counts."""
    try:
        return _of_torchrun(environ) or _of_mpirun(environ) or _of_srun(environ)
    except (ValueError, LookupError, ZeroDivisionError):  # a variable of the same name that no launcher set
        return None


def _of_torchrun(environ: Mapping[str, str]) -> RankInfo | None:
    if not all(environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    rank, world_size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
    if "LOCAL_WORLD_SIZE" in environ:
        local_world_size = int(environ["LOCAL_WORLD_SIZE"])
        local_rank = int(environ.get("LOCAL_RANK", rank % local_world_size))
        names = ("GROUP_RANK", "GROUP_WORLD_SIZE")
        node = (int(environ[names[0]]), int(environ[names[1]])) if all(name in environ for name in names) else None
        return RankInfo(rank, world_size, local_rank, local_world_size, known_node=node)
    # The user's own script has set the four, perhaps from those of the launcher around it.
    outer = _of_mpirun(environ) or _of_srun(environ)
    if outer and (outer.rank, outer.world_size) == (rank, world_size):
        return replace(outer, starter="torchrun")
    if world_size == 1 or is_loopback(environ["MASTER_ADDR"]):
        return RankInfo(rank, world_size, rank, world_size)
    return RankInfo(rank, world_size, int(environ.get("LOCAL_RANK", 0)), 1, is_guessed=True)


def _of_mpirun(environ: Mapping[str, str]) -> RankInfo | None:
    for names in MPI_NAMES:
        if all(name in environ for name in names):
            rank, world_size, local_rank, local_world_size = (int(environ[name]) for name in names)
            return RankInfo(rank, world_size, local_rank, local_world_size, "mpirun")
    return None


def _of_srun(environ: Mapping[str, str]) -> RankInfo | None:
    if int(environ.get("SLURM_STEP_ID", _LAST_REAL_STEP + 1)) > _LAST_REAL_STEP or "SLURM_PTY_PORT" in environ:
        return None
    counts = [  # written as 4(x2),3
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(times or 1))
    ]
    rank, local_rank, node = (int(environ[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
    return RankInfo(rank, sum(counts), local_rank, counts[node], "srun", (node, len(counts)))
