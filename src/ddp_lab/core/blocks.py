"""The launchers' settings. They stand in blocks that are always present, so `cluster=ours launcher=local` composes."""

from dataclasses import dataclass
from typing import Any, Literal

from ddp_lab.core.schema import MAX_SECONDS, setting


@dataclass(frozen=True)
class TorchrunSettings:
    hosts: list[str] = setting([], "Where to start torchrun, one host for each of `nodes`; empty for this host.")
    remote_shell: list[str] = setting(["ssh", "-o", "BatchMode=yes"], "Reaches a host, given its name and a command.")
    args: list[str] = setting([], "More arguments for torchrun.")


@dataclass(frozen=True)
class AccelerateSettings:
    config_file: str | None = setting(None, "Accelerate's config; null uses plain DDP, never your default config.")
    args: list[str] = setting([], "More arguments for accelerate launch.")


@dataclass(frozen=True)
class MpirunSettings:
    program: str = setting("mpirun", "Open MPI's or MPICH's mpirun.")
    hostfile: str | None = setting(None, "In that MPI's own format; null for this host, or the allocation.")
    args: list[str] = setting([], "More arguments for mpirun.")


@dataclass(frozen=True)
class SlurmSettings:
    partition: str | None = setting(None, "Null for the default partition.")
    account: str | None = setting(None, "The account to charge.")
    qos: str | None = setting(None, "The quality of service.")
    time: int | str = setting(
        30, "The time limit: minutes, or as sbatch takes it, such as '2:00:00'.", at_least=0, at_most=MAX_SECONDS // 60
    )
    gpus_per_node: int | str | None = setting(None, "A number, or TYPE:NUMBER.", at_least=0, at_most=1024)
    cpus_per_task: int | None = setting(None, "Cores for each rank.", at_least=1, at_most=2**15)
    mem: str | None = setting(None, "Memory for each node, such as 64G.")
    setup: list[str] = setting([], "Shell lines that run before the ranks start, such as `module load cuda`.")
    options: dict[str, Any] = setting({}, "More options for sbatch, as slurm.options.constraint=h100; true for a flag.")
    srun_args: list[str] = setting([], "More arguments for srun, such as --mpi=pmix.")


@dataclass(frozen=True)
class KubeflowSettings:
    runtime: Literal["torch", "mpi"] = setting("torch", "How the runtime starts ranks: torch or mpi.")
    runtime_name: str | None = setting(None, "Null for torch-distributed, or with mpi for deepspeed-distributed.")
    namespace: str | None = setting(None, "Null for kubectl's current one.")
    image: str | None = setting(None, "An image with ddp_lab installed; null for the runtime's own.")
    volume_claim: str | None = setting(None, "The PersistentVolumeClaim that takes the results.")
    mount_path: str = setting("/results", "Where the pods mount it.")
    resources: dict[str, str] = setting({}, "Each pod's limits, such as {nvidia.com/gpu: 8, memory: 64Gi}.")
    labels: dict[str, str] = setting({}, "The TrainJob's labels, such as a queue's name.")
    secret_name: str | None = setting(None, "A Secret with an entry for each secret in the config, such as HF_TOKEN.")
