"""DTensor: tensor and sequence parallelism, and the replicas of any model whose parameters are DTensors.

It patches only the forward passes of two autograd functions, which torch.compile does not trace but calls.
The stack tells whose a collective is.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.frames import calling_line
from ddp_lab.distributed.torch_private import is_fake
from ddp_lab.recorder.adapters.naming import ModuleNames
from ddp_lab.recorder.collectives import Purpose
from ddp_lab.recorder.observer import PATCH_FRAMES, Observer
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter, Named, Patch, Replicas
from ddp_lab.recorder.weights import is_readable

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_REDISTRIBUTE_DEPTH = 16  # frames, from here to the function that issues all of DTensor's collectives
_UPKEEP = Purpose("dtensor", "dtensor")  # as for a gradient's norm or full_tensor()
_BACKWARD_PURPOSE = "_ddp_lab_purpose"  # on a node of the graph


class DTensors(Adapter):
    modules = ("torch.distributed.tensor._api",)
    is_always_asked = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._names = observer, ModuleNames()
        api = sys.modules[self.modules[0]]
        self._type, self._redistribute = api.DTensor, api.redistribute_local_tensor.__code__
        self._own_shards: set[str | int] = set()  # the parameters that the script has split, by name or else by id

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        return (
            Patch(module._FromTorchTensor, "forward", cls._from_local),
            Patch(module.Redistribute, "forward", cls._note_origin),
        )

    def _note_origin(self, args: Any, _kwargs: Any) -> None:
        """The node's backward pass may communicate, even where its forward pass does not."""
        node, tensor = args[:2]
        if tensor.requires_grad and not (is_fake(self._observer.weights.held(tensor)) or self._observer.in_backward):
            module = self._calling_module(sys._getframe())
            setattr(
                node, _BACKWARD_PURPOSE, Purpose("activations", "dtensor", module, True, calling_line(PATCH_FRAMES))
            )

    def _from_local(self, args: Any, kwargs: Any) -> None:
        """A parameter is a shard if it goes into what the script declares to be this rank's features or summand."""
        self._note_origin(args, kwargs)
        tensor, placements = args[1], args[3]
        if self._observer.recorder.step or not any(_is_own_part(tensor, place) for place in placements):
            return
        if leaves := _leaves_of(tensor):
            # Under FSDP they are gathered copies, which have the names of the parameters only now.
            names = {id(p): name for model in self._models() for name, p in model.named_parameters()}
            self._own_shards |= {names.get(id(p), id(p)) for p in leaves if not is_fake(p)}

    def purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        if not signature.is_async(arguments):  # as all of DTensor's are, so FSDP's are spared a walk of the stack
            return None
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_REDISTRIBUTE_DEPTH):
            if frame is None:
                break
            if frame.f_code is self._redistribute:
                module, backward = self._calling_module(frame), self._observer.in_backward
                if (
                    backward
                    and not module
                    and (noted := getattr(torch._C._current_autograd_node(), _BACKWARD_PURPOSE, None))
                ):
                    return noted
                return Purpose("activations", "dtensor", module, backward) if module or backward else _UPKEEP
            frame = frame.f_back
        return None

    def shard_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter._local_tensor if isinstance(parameter, self._type) else None

    def model_ranks(self) -> int:
        return math.prod(group.size() for group in _dimensions(self._meshes()))

    def replicas(self, step: int) -> Iterator[Replicas]:
        """A parameter is the same along a dimension on which it is placed so, or which splits only other parameters."""
        if not (meshes := self._meshes()):
            return
        observer, me = self._observer, dist.get_rank()
        spans = {mesh: set(mesh.mesh.flatten().tolist()) - {me} for mesh in meshes}
        members = {group: set(dist.get_process_group_ranks(group)) for group in _dimensions(meshes)}
        data_peers = set(observer.collectives.members.get(observer.data_group or "", ())) - {me}
        splitting = [group for group, ranks in members.items() if data_peers.isdisjoint(ranks)]
        whole: dict[dist.ProcessGroup, Named] = defaultdict(dict)
        presumed: dict[dist.ProcessGroup, list[str]] = defaultdict(list)
        for name, parameter in observer.weights.optimized(self._models()).items():
            local, groups, unplaced = parameter, [], splitting
            if isinstance(parameter, self._type):
                local, mesh = parameter._local_tensor, parameter.device_mesh
                groups = [mesh.get_group(dim) for dim, place in enumerate(parameter.placements) if place.is_replicate()]
                unplaced = [group for group in splitting if spans[mesh].isdisjoint(members[group])]
            if not self._own_shards.isdisjoint((name, id(parameter))):
                unplaced = []
            for group in groups + unplaced if is_readable(local) else ():
                whole[group][name] = local
                presumed[group] += [name] * (group in unplaced)
        for group, parameters in whole.items():
            if group.size() > 1:
                framework = "dtensor" if group in splitting else "fsdp"
                yield Replicas(
                    observer.collectives.name_of(group), parameters, (0, step + 1), framework, (), presumed[group]
                )

    def _models(self) -> list[torch.nn.Module]:
        return [*self._names.models, *self._observer.weights.models()]

    def _meshes(self) -> list[Any]:
        parameters = self._observer.weights.of_optimizers()
        return list({id(p.device_mesh): p.device_mesh for p in parameters if isinstance(p, self._type)}.values())

    def _calling_module(self, frame: FrameType | None) -> str | None:
        """The innermost module whose forward pass runs."""
        calls: list[FrameType] = []
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                if not calls and (name := self._names.get(frame.f_locals["self"])):
                    return name
                calls.append(frame)
            frame = frame.f_back
        if not calls or (model := calls[-1].f_locals["self"]) in self._names.models:
            return None
        if next(model.parameters(), None) is None:  # such as a loss, which may be made anew in each step
            return None
        self._names.add(model, None)
        return self._names.get(calls[0].f_locals["self"])


def _is_own_part(tensor: torch.Tensor, place: Any) -> bool:
    """Activations that are split along another dimension than the last are rows or tokens, which share all weights."""
    return not place.is_replicate() and (tensor.is_leaf or place.is_partial() or place.is_shard(tensor.dim() - 1))


def _leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The trained tensors that it was computed from, since it last was a DTensor."""
    leaves = [tensor] if tensor.is_leaf and tensor.requires_grad else []
    nodes: list[Any] = [tensor.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and node.name() != "_ToTorchTensorBackward":
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [before for before, _ in node.next_functions]
    return leaves


def _dimensions(meshes: list[Any]) -> list[dist.ProcessGroup]:
    """This rank's group along each dimension of the meshes, once."""
    groups = (mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim))
    return list({tuple(dist.get_process_group_ranks(group)): group for group in groups}.values())
