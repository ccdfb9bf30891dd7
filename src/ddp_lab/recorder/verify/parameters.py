"""Finds the model's parameters, by name, in the tensors that an optimizer holds."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ddp_lab.recorder.verify import sketch

T = TypeVar("T")
_LEAST_MOVE = 0.4  # of eps: by less, a 16-bit weight would round back to itself
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


@dataclass(frozen=True)
class Slot:
    """A parameter, or this rank's part of it, inside a tensor."""

    name: str
    shape: Sequence[int]
    run: tuple[int, int, int] | None = None  # in a flat tensor: its offset, its count, and its start in the parameter

    def sketch(self, tensor: Tensor) -> tuple[str, Tensor]:
        if self.run is None:
            return sketch.of_tensor(tensor)
        offset, count, start = self.run
        return f"from {start}", sketch.of_run(tensor.detach().view(-1)[offset : offset + count], start, self.shape)


class Parameters:
    def __init__(self) -> None:
        self._slots: dict[int, list[Slot]] = defaultdict(list)  # by the id of the tensor
        self._tensors: dict[int, Tensor] = {}  # those of the models
        self._names: dict[tuple[int, str], str] = {}
        self._models: list[nn.Module] = []
        self._known: dict[int, Tensor] = {}  # holding them keeps their ids from being used again

    def slots_in(self, tensor: Tensor) -> list[Slot]:
        return self._slots[id(tensor)]

    def others(self, trained: Sequence[Tensor]) -> list[Tensor]:
        """The models' remaining tensors, such as frozen weights."""
        ids = set(map(id, trained))
        return [tensor for key, tensor in self._tensors.items() if key not in ids and not tensor.is_meta]

    def overflows(self) -> int:
        """The updates that a DeepSpeed engine has skipped."""
        return sum(vars(model).get("skipped_steps", 0) for model in self._models)

    def learn(self, trained: Sequence[Tensor]) -> None:
        new = [tensor for tensor in trained if id(tensor) not in self._known]
        if not new:
            return
        self._known |= {id(tensor): tensor for tensor in new}
        for model in _models(trained):
            if not any(model is known for known in self._models):
                self._models.append(model)
            self._add_model(model, new)
        for index, tensor in enumerate(trained):  # a bare tensor, or a master copy that the script made
            is_new = id(tensor) not in self._slots and id(tensor) not in self._tensors
            if is_new and tensor.grad is not None and tensor.numel() and not self._is_under_zero():
                self._slots[id(tensor)] = [Slot(self._name(tensor, "", f"parameter {index}"), tensor.shape)]

    def _is_under_zero(self) -> bool:
        """Then a tensor without parameters is padding."""
        return any(_is_in_zero(parameter) for model in self._models for parameter in model.parameters())

    def _add_model(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        paths = {id(module): path for path, module in model.named_modules()}
        for flat in filter(None, (_flat_parameter(module) for module in model.modules())):
            self._add_flat_parameter(flat[0], paths)
        for path, parameter in model.named_parameters():
            if _is_in_zero(parameter):
                for tensor, shape, run in _zero_fragments(parameter, trained):
                    self._add(tensor, Slot(self._name(parameter, "", path), shape, run))
            elif hasattr(parameter, "ds_tensor"):  # frozen, under ZeRO-3
                slot = Slot(self._name(parameter, "", path), parameter.ds_shape, _zero3_run(parameter, 0))  # type: ignore[attr-defined]
                self._add(self._tensors.setdefault(id(parameter.ds_tensor), parameter.ds_tensor), slot)
            elif id(parameter) not in self._tensors and parameter.is_floating_point():
                self._tensors[id(parameter)] = parameter
                self._add(parameter, Slot(self._name(parameter, "", path), parameter.shape))

    def _add_flat_parameter(self, flat: Any, paths: dict[int, str]) -> None:
        """FullyShardedDataParallel's. With use_orig_params, the optimizer holds views of it."""
        for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            tensor = flat._params[index] if flat._params else flat
            self._tensors[id(tensor)] = tensor
            name = self._name(info.module, info.param_name, f"{paths[id(info.module)]}.{info.param_name}")
            if part.in_shard:
                run = 0 if flat._params else part.offset_in_shard, part.numel_in_shard, part.intra_param_start_idx
                self._add(tensor, Slot(name, flat._shapes[index], run))

    def _add(self, tensor: Tensor, slot: Slot) -> None:
        if slot not in self._slots[id(tensor)] and (slot.run is None or slot.run[1] > 0):
            self._slots[id(tensor)].append(slot)

    def _name(self, owner: object, attribute: str, path: str) -> str:
        """The path without wrappers, so that it is the same in any layout. A second model's may get a number."""
        key = id(owner), attribute
        if key not in self._names:
            name = plain = ".".join(word for word in path.split(".") if word and word not in _WRAPPERS)
            taken, number = set(self._names.values()), 1
            while name in taken:
                name = f"{plain} ({(number := number + 1)})"
            self._names[key] = name
        return self._names[key]


def instances(kind: type[T]) -> list[T]:
    """All that exist. `isinstance` would ask proxies for their class, and wake lazy modules."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def perturb(share: float) -> None:
    """Move every weight by up to `share` of itself. Replicas move alike, and a negative share the opposite way."""
    for parameter in instances(nn.Parameter) + [each for each in instances(Tensor) if _is_sharded_parameter(each)]:
        local = getattr(parameter, "ds_tensor", parameter).detach()
        local = local.to_local() if hasattr(local, "to_local") else local
        if local.is_meta or not local.is_floating_point() or not local.untyped_storage().size():
            continue
        most = math.copysign(max(abs(share), _LEAST_MOVE * torch.finfo(local.dtype).eps), share)
        generator = torch.Generator(local.device).manual_seed(local.numel())
        rows = torch.atleast_1d(local.data)
        for piece in rows.split(max(1, 2**24 // max(1, math.prod(rows.shape[1:])))):
            change = torch.empty_like(piece, dtype=torch.promote_types(piece.dtype, torch.float32))
            piece.copy_(change.uniform_(-1, 1, generator=generator).mul_(most).add_(1).mul_(piece))


def _is_sharded_parameter(tensor: Tensor) -> bool:
    """A DTensor that was made a parameter keeps its class."""
    return isinstance(tensor, nn.Parameter) and not issubclass(type(tensor), nn.Parameter)


def _models(trained: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that are being trained, in an order that is the same in every process."""
    modules = [module for module in instances(nn.Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    places = {id(tensor): place for place, tensor in enumerate(trained)}
    found = []
    for model in (module for module in modules if id(module) not in children):
        own = list(model.parameters())
        first = min((places[id(each)] for each in own if id(each) in places), default=math.inf)
        if first < math.inf or any(_is_in_zero(each) or (each.is_leaf and each.grad is not None) for each in own):
            found.append(((first, -len(own), type(model).__name__), model))
    return [model for _, model in sorted(found, key=lambda pair: pair[0])]


def _flat_parameter(module: nn.Module) -> tuple[Any] | None:
    handle = vars(module).get("_handle")
    return (handle.flat_param,) if hasattr(handle, "flat_param") else None  # type: ignore[union-attr]


def _is_in_zero(parameter: Any) -> bool:
    """Whether DeepSpeed's optimizer trains a partitioned master copy of it."""
    return hasattr(parameter, "_hp_mapping") or (hasattr(parameter, "_z3_optimizer") and parameter.requires_grad)


def _zero_fragments(
    parameter: Any, trained: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Sequence[int], tuple[int, int, int]]]:
    if hasattr(parameter, "_z3_optimizer"):
        zero = parameter._z3_optimizer
        if position := zero.grad_position.get(zero.get_param_id(parameter)):
            yield zero.fp32_partitioned_groups_flat[position[0]], parameter.ds_shape, _zero3_run(parameter, position[1])
    elif mapping := parameter._hp_mapping:
        address, memory = mapping.hp_fragment_address, mapping.hp_fragment.untyped_storage().data_ptr()
        run = address.start, address.numel, mapping.lp_fragment_address.start
        yield from ((flat, parameter.shape, run) for flat in trained if flat.untyped_storage().data_ptr() == memory)


def _zero3_run(parameter: Any, offset: int) -> tuple[int, int, int]:
    share = parameter.ds_tensor.ds_numel
    start = torch.distributed.get_rank(parameter.ds_process_group) * share
    return offset, min(share, parameter.ds_numel - start), start
