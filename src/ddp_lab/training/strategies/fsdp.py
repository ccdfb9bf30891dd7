"""torch's `fully_shard`, over all ranks (FSDP) or within each of several replicas (HSDP)."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.phrases import name_some
from ddp_lab.core.step import Step
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.training.context import Context
from ddp_lab.training.metrics.clock import StepClock
from ddp_lab.training.numerics import Numerics
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.shards import fill, whole
from ddp_lab.training.strategies import transfer
from ddp_lab.training.strategies.base import Tensors
from ddp_lab.training.strategies.options import Fsdp
from ddp_lab.training.strategies.sharded import ShardedStrategy, batch_norms
from ddp_lab.training.wrapper import Wrapper


class FsdpStrategy(ShardedStrategy):
    def __init__(self, ctx: Context, numerics: Numerics, clock: StepClock) -> None:
        super().__init__(ctx, numerics, clock)
        self._option: Fsdp = ctx.job.strategy.build()
        sizes = set(ctx.gather(self._option.ranks_per_replica(ctx.world_size, ctx.local_world_size)))
        if len(sizes) > 1:
            raise Unsupported(
                "strategy=hsdp puts a replica on each node, but they are unequal. Set strategy.shard_size."
            )
        self._ranks = torch.arange(ctx.world_size).view(-1, sizes.pop())  # [replicas, shards]
        self._mesh = _mesh(ctx, self._ranks)
        self.shard_group = self._mesh.get_group(self._mesh.ndim - 1)
        self.input_dtype = getattr(torch, ctx.precision.autocast) if ctx.precision.autocast else None

    def prepare(self, recipe: Recipe) -> None:
        ctx = self.ctx
        module, weights = self._build(recipe, self._option.sharded_init)
        if scalars := [name for name, parameter in module.named_parameters() if parameter.dim() == 0]:
            raise Unsupported(f"FSDP cannot shard a scalar, such as {name_some(scalars)}. Give it the shape [1].")
        self._keep_plain_copy(module)
        blocks = self._blocks(recipe, module)
        if not blocks:
            ctx.add_note(
                f"workload={ctx.job.workload.name} names no blocks, so each rank gathers all weights at once. "
                "Let blocks_of() return the model's layers, and it gathers one at a time."
            )
        self.model = Wrapper(module, self.input_dtype)
        self._shard(blocks)
        if weights is not None:
            module.to_empty(device="cpu" if self._option.cpu_offload else ctx.device)
            self._load_weights(module, weights)
            for buffer in module.buffers():
                buffer.data = buffer.to(ctx.device)
        if ctx.job.compile:
            recipe.compile_model(ctx, module)
        self._adopt(recipe, module)
        if (kind := type(self.schedule.optimizer).__name__).endswith("Adafactor"):
            raise Unsupported(f"{kind} keeps sums over rows and columns, which FSDP cannot shard. Use strategy=ddp.")
        self._measure(recipe, module)

    def _shard(self, blocks: Sequence[torch.nn.Module]) -> None:
        option, module = self._option, self.model.module
        offload = CPUOffloadPolicy(pin_memory=self.ctx.device.type == "cuda") if option.cpu_offload else OffloadPolicy()
        # Under mixed precision the ranks gather 16-bit weights, and reduce the gradients in 32.
        mixed = MixedPrecisionPolicy(self.input_dtype, self.ctx.dtype, cast_forward_inputs=False)
        in_float32 = batch_norms(module) if self.input_dtype else []
        self._in_float32 = {name for name, part in module.named_modules() if part in in_float32}
        units = {module, *_with_own_weights(blocks, module), *in_float32}
        # A unit takes the parameters that no unit within it has. The root's are needed again at once, so it keeps them.
        for unit in reversed([part for part in module.modules() if part in units]):
            if self.ctx.job.find_unused_parameters:
                names = [n for n, p in unit.named_parameters() if p.requires_grad and not isinstance(p, DTensor)]
                unit.register_forward_hook(partial(_give_each_a_gradient, names))
            fully_shard(
                unit,
                mesh=self._mesh,
                reshard_after_forward=option.reshard_after_forward and unit is not module,
                mp_policy=MixedPrecisionPolicy() if unit in in_float32 else mixed,
                offload_policy=offload,
            )
            unit.register_forward_hook(_reshard_if_no_backward_follows)

    def _take_weight(self, target: torch.Tensor, weight: torch.Tensor) -> None:
        fill(target, weight)

    @property
    def replicas(self) -> list[int]:
        return self._ranks[:, self.ctx.rank % self._ranks.shape[1]].tolist()

    def micro_batch(self, step: Step, number: int) -> AbstractContextManager[object]:
        """Each backward pass reduces, or a rank would hold the whole gradient.

        HSDP's all-reduce does not wait for the last micro-batch either: if that skipped a block, torch would keep the
        block's sum so far for a later update.
        """
        return nullcontext()

    def whole_weights(self) -> Tensors:
        def as_computed(name: str, weight: torch.Tensor) -> torch.Tensor:
            is_cast = (
                self.input_dtype and weight.is_floating_point() and name.rpartition(".")[0] not in self._in_float32
            )
            return weight.to(self.input_dtype) if is_cast else weight

        parameters = self.model.module.named_parameters()
        return self._on_rank_0((name, as_computed(name, whole(p, self.ctx.device))) for name, p in parameters)

    def whole_gradients(self) -> Tensors:
        parameters = self.model.module.named_parameters()
        return self._on_rank_0((name, whole(p.grad, self.ctx.device)) for name, p in parameters if p.grad is not None)

    def save_shards(self, folder: Path) -> None:
        transfer.save_shards(self.model.module, self.schedule.optimizer, folder)


def _mesh(ctx: Context, ranks: torch.Tensor) -> DeviceMesh:
    """The groups are made here, since those of `init_device_mesh` would not have the job's timeout."""
    assert dist.group.WORLD is not None
    if len(ranks) == 1:
        return DeviceMesh.from_group(dist.group.WORLD, ctx.device.type)
    timeout = None if ctx.job.timeout_s is None else timedelta(seconds=ctx.job.timeout_s)
    groups = [dist.new_subgroups_by_enumeration(lists.tolist(), timeout)[0] for lists in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, ctx.device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _with_own_weights(blocks: Sequence[torch.nn.Module], model: torch.nn.Module) -> list[torch.nn.Module]:
    """A weight belongs to one unit. A block that shares one with a module outside it is gathered with the root."""

    def holders(module: torch.nn.Module) -> Counter[torch.Tensor]:
        return Counter(weight for part in module.modules() for weight in part.parameters(recurse=False))

    in_model = holders(model)
    return [block for block in blocks if all(in_model[weight] == count for weight, count in holders(block).items())]


def _reshard_if_no_backward_follows(unit: torch.nn.Module, *_: Any) -> None:
    """Else an evaluation would leave gathered weights where the checks and the checkpoints look for the shards."""
    if not torch.is_grad_enabled():
        cast(FSDPModule, unit).reshard()


def _give_each_a_gradient(names: list[str], unit: torch.nn.Module, _inputs: Any, output: Any) -> None:
    """FSDP reduces only the gradients that exist, so a rank that left a layer out would send less than the others."""
    gathered = [unit.get_parameter(name) for name in names]

    def begin_with_zeros(_gradient: Any) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if outputs:
        torch.autograd.graph.register_multi_grad_hook(outputs, begin_with_zeros, mode="any")
