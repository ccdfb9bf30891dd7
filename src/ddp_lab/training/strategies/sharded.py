"""What the strategies have in common in which no rank holds all of the training's state."""

import copy
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import name_some
from ddp_lab.core.schema import show
from ddp_lab.training.recipe import Recipe
from ddp_lab.training.strategies.base import Strategy, Tensors, hollow_copy

Weights = Iterable[tuple[str, torch.Tensor]]
_DDP_KEYS = ("bucket_cap_mb", "static_graph", "gradient_as_bucket_view", "log_buckets")
_COPIES_UNDER_DDP = 4  # the weights, their gradient, and Adam's two moments


class ShardedStrategy(Strategy):
    writes_shards = True
    _plain: torch.nn.Module | Exception

    def _build(self, recipe: Recipe, sharded_init: bool | None) -> tuple[torch.nn.Module, Weights | None]:
        """The model on its device and equal on all ranks; or on the meta device, with its weights to come."""
        ctx, job = self.ctx, self.ctx.job
        if unused := [f"{key}={show(getattr(job, key))}" for key in _DDP_KEYS if getattr(job, key)]:
            ctx.add_note(f"strategy={job.strategy.name} ignores what is for DDP alone: {name_some(unused)}.")
        module, weights = self._build_on_meta(recipe, sharded_init) or (None, None)
        self.was_whole = module is None
        if module is None:
            module = self.numerics.place_model(recipe.build_model(ctx))
            for tensor in (*module.parameters(), *module.buffers()):  # as DDP does
                tensor.data = tensor.data.contiguous()
                dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)
        else:
            module = self.numerics.cast_model(module)
            ctx.add_info(sharded_init=True)
        if sparse := [name for name, part in module.named_modules() if getattr(part, "sparse", None) is True]:
            raise Unsupported(
                f"strategy={job.strategy.name} cannot shard the sparse gradient of {name_some(sparse)}. "
                "Use sparse=False there, or strategy=ddp."
            )
        if self.input_dtype and ctx.device.type == "cpu":
            norms = [part for part in module.modules() if isinstance(part, torch.nn.LayerNorm | torch.nn.GroupNorm)]
            for norm in (*norms, *batch_norms(module)):
                norm.register_forward_pre_hook(_narrow_input)
        return module.train(), weights

    def _build_on_meta(self, recipe: Recipe, wanted: bool | None) -> tuple[torch.nn.Module, Weights] | None:
        ctx = self.ctx
        if wanted is False:
            return None
        with torch.random.fork_rng([]):  # if the model turns out small, build_model must draw what it draws under DDP
            built = recipe.build_on_meta(ctx)
        if built is None and wanted:
            raise InvalidInput(
                f"strategy.sharded_init=true needs build_on_meta(), which workload={ctx.job.workload.name} lacks."
            )
        if built is None or wanted:
            return built
        size = sum(parameter.numel() for parameter in built[0].parameters()) * ctx.dtype.itemsize
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / ctx.local_world_size
        device = torch.cuda.get_device_properties(ctx.device).total_memory if ctx.device.type == "cuda" else host
        return built if any(ctx.gather(size > min(host, device / _COPIES_UNDER_DDP))) else None

    def _load_weights(self, module: torch.nn.Module, weights: Weights) -> None:
        """`module` is the one from `build_on_meta`."""
        missing = dict(module.named_parameters()) | dict(module.named_buffers())
        for name, weight in weights:
            if (target := missing.pop(name, None)) is None:  # a tied weight's second name
                continue
            if target.shape != weight.shape:
                raise InvalidInput(f"build_on_meta() gives {name} as {list(weight.shape)}, not {list(target.shape)}.")
            self._take_weight(target, weight.detach())
        if missing:
            raise InvalidInput(
                f"build_on_meta() of workload={self.ctx.job.workload.name} gives no values for "
                f"{name_some(list(missing))}. Yield each parameter and each buffer."
            )

    @abstractmethod
    def _take_weight(self, target: torch.Tensor, weight: torch.Tensor) -> None:
        """Keep this rank's part of `weight` in `target`."""

    def _keep_plain_copy(self, module: torch.nn.Module) -> None:
        """Before it is sharded, after which it cannot be copied."""
        try:
            self._plain = hollow_copy(module)
        except Exception as error:  # only the gradient check needs it, and says why it did not run
            self._plain = error

    def plain_copy(self) -> torch.nn.Module:
        if isinstance(self._plain, Exception):
            raise self._plain
        plain, live = copy.deepcopy(self._plain), dict(self.model.module.named_modules())
        for name, part in plain.named_modules():  # its counters and its buffers have moved on since
            numbers = {key: value for key, value in vars(live[name]).items() if isinstance(value, int | float)}
            vars(part).update({key: value for key, value in numbers.items() if key in vars(part)})
            for key, buffer in live[name].named_buffers(recurse=False):
                setattr(part, key, buffer.clone())
        return plain

    def _on_rank_0(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Tensors:
        """All ranks take part in gathering each, and rank 0 keeps them off its device."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if self.ctx.rank == 0}

    def rank_state(self) -> dict[str, Any]:
        """Unlike DDP, it never spreads rank 0's buffers."""
        module = self.model.module
        saved = module.state_dict().keys()
        return {"buffers": {name: buffer.cpu() for name, buffer in module.named_buffers() if name in saved}}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:
        for name, buffer in state.get("buffers", {}).items():
            self.model.module.get_buffer(name).copy_(buffer)


def _narrow_input(norm: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A float32 buffer widens the activations. A CPU's norms then refuse 16-bit weights, even under autocast."""
    if inputs and norm.weight is not None and norm.weight.element_size() < inputs[0].element_size():
        return inputs[0].to(norm.weight.dtype), *inputs[1:]
    return None


def batch_norms(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Their kernels refuse weights of another dtype than their running statistics."""
    return [part for part in module.modules() if getattr(part, "running_mean", None) is not None]
