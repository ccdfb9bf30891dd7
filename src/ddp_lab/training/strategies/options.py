"""The `strategy` config group: each option's keys, and what it refuses before any rank starts. It loads no torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, locate
from ddp_lab.core.schema import MAX_RANKS, setting
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.deepspeed_config import own_settings

_SHARDED_INIT = (
    "Build the model shard by shard. Null does so where the workload can, and the model is too large for DDP."
)


def is_sharded(job: Job) -> bool:
    """Whether a rank lacks some of the weights or of their gradients, so that a workload cannot work on them itself."""
    return job.strategy.build().is_sharded


@dataclass(frozen=True)
class Ddp:
    implementation: ClassVar[str] = "ddp_lab.training.strategies.ddp.DdpStrategy"
    is_sharded: ClassVar[bool] = False
    owns_backward: ClassVar[bool] = False  # or leaves it to autograd

    def has_replicas(self, world_size: int, ranks_per_node: int) -> bool:
        """Whether several ranks each update their own copy of a weight, so that the copies can drift apart."""
        return world_size > 1


class _Sharded:
    is_sharded: ClassVar[bool] = True

    def check(self, job: Job) -> None:
        name = f"strategy={job.strategy.name}"
        # With another interpreter, the workload's class may be known only to the ranks.
        if job.python is None and not issubclass(locate(job.workload.target, "workload"), Recipe):
            raise InvalidInput(
                f"{name} is for the lab's training loop, which workload={job.workload.name} does not use. Remove it."
            )
        if job.backend.name == "mpi":
            raise InvalidInput(f"{name} cannot run on backend=mpi. Use backend=auto, with any launcher.")
        if job.comm_hook not in (None, "none"):
            raise InvalidInput(f"comm_hook={job.comm_hook} compresses DDP's buckets, and {name} has none. Remove it.")
        if job.probe_buckets:
            raise InvalidInput(
                f"`tune` and probe_buckets measure DDP's buckets, and {name} has none. Use strategy=ddp."
            )


@dataclass(frozen=True)
class Fsdp(_Sharded):
    reshard_after_forward: bool = setting(
        True, "Free a block's weights after its forward pass. False saves their second all-gather, and costs memory."
    )
    cpu_offload: bool = setting(False, "Keep the shards and the optimizer in the host's memory, and update them there.")
    sharded_init: bool | None = setting(None, _SHARDED_INIT)

    implementation: ClassVar[str] = "ddp_lab.training.strategies.fsdp.FsdpStrategy"
    owns_backward: ClassVar[bool] = False

    def check(self, job: Job) -> None:
        super().check(job)
        if self.cpu_offload and job.precision.build().loss_scaling:
            raise InvalidInput(
                f"strategy.cpu_offload=true cannot run with precision={job.precision.name}: torch's loss scaler "
                "needs the gradients on the device. Use precision=bf16_mixed."
            )

    def ranks_per_replica(self, world_size: int, ranks_per_node: int) -> int:
        return world_size

    def has_replicas(self, world_size: int, ranks_per_node: int) -> bool:
        return self.ranks_per_replica(world_size, ranks_per_node) < world_size


@dataclass(frozen=True)
class Hsdp(Fsdp):
    shard_size: int | None = setting(
        None,
        "The ranks that share one replica. Null is a node's ranks, or 2 on one node.",
        at_least=1,
        at_most=MAX_RANKS,
    )

    def check(self, job: Job) -> None:
        super().check(job)
        if self.shard_size or job.launcher.name != "external":  # there only the ranks know their nodes
            self.ranks_per_replica(job.world_size, job.world_size // job.nodes)

    def ranks_per_replica(self, world_size: int, ranks_per_node: int) -> int:
        size = self.shard_size or (min(2, world_size) if ranks_per_node == world_size else ranks_per_node)
        if world_size % size:
            raise InvalidInput(
                f"strategy=hsdp cannot split world_size={world_size} into replicas of strategy.shard_size={size}. "
                f"Use a strategy.shard_size that divides {world_size}."
            )
        return size


@dataclass(frozen=True)
class DeepSpeed(_Sharded):
    stage: int = setting(
        2, "ZeRO's stage: 1 shards the optimizer, 2 the gradients too, and 3 the weights too.", at_least=1, at_most=3
    )
    config: str | None = setting(None, "Your own DeepSpeed config, as a JSON file.")
    sharded_init: bool | None = setting(None, f"For stage 3. {_SHARDED_INIT}")

    implementation: ClassVar[str] = "ddp_lab.training.strategies.deepspeed.DeepSpeedStrategy"
    owns_backward: ClassVar[bool] = True

    def check(self, job: Job) -> None:
        super().check(job)
        if self.sharded_init and self.stage < 3:
            raise InvalidInput(
                f"strategy.sharded_init=true needs strategy.stage=3: at stage {self.stage} each rank holds all weights."
            )
        if job.python is None and job.launcher.name != "kubeflow" and find_spec("deepspeed") is None:
            raise InvalidInput("strategy=deepspeed needs DeepSpeed. Install it with `pip install deepspeed`.")
        if self.config is not None:
            own_settings(self.config, self.stage, job)

    def has_replicas(self, world_size: int, ranks_per_node: int) -> bool:
        return False  # one rank updates each weight, and the others copy it from there
