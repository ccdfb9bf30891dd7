"""DTensor: tensor and sequence parallelism, and the replicas of any model whose parameters are DTensors.

It patches nothing, since torch.compile traces through DTensor's code. The stack tells whose a collective is.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.recorder.adapters.naming import ModuleNames
from ddp_lab.recorder.collectives import Purpose, Signature
from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.parallelism import Adapter, Named, Replicas
from ddp_lab.recorder.weights import is_readable

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_REDISTRIBUTE_DEPTH = 16  # frames, from here to the function that issues all of DTensor's collectives
_UPKEEP = Purpose("dtensor", "dtensor")  # as for a gradient's norm or full_tensor()


class DTensors(Adapter):
    modules = ("torch.distributed.tensor._api",)
    is_always_asked = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._names = observer, ModuleNames()
        api = sys.modules[self.modules[0]]
        self._type, self._redistribute = api.DTensor, api.redistribute_local_tensor.__code__

    def purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_REDISTRIBUTE_DEPTH):
            if frame is None:
                break
            if frame.f_code is self._redistribute:
                module, backward = self._calling_module(frame), self._observer.in_backward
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
        plain = []
        for name, parameter in observer.weights.optimized([*self._names.models, *observer.weights.models()]).items():
            if not isinstance(parameter, self._type):
                local, groups = parameter, splitting
                plain.append(name)
            else:
                local, mesh = parameter._local_tensor, parameter.device_mesh
                groups = [mesh.get_group(dim) for dim, place in enumerate(parameter.placements) if place.is_replicate()]
                groups += [group for group in splitting if spans[mesh].isdisjoint(members[group])]
            for group in groups if is_readable(local) else ():
                whole[group][name] = local
        for group, parameters in whole.items():
            if group.size() > 1:
                framework = "dtensor" if group in splitting else "fsdp"
                presumed = [name for name in plain if name in parameters]
                yield Replicas(observer.collectives.name_of(group), parameters, (0, step + 1), framework, (), presumed)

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


def _dimensions(meshes: list[Any]) -> list[dist.ProcessGroup]:
    """This rank's group along each dimension of the meshes, once."""
    groups = (mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim))
    return list({tuple(dist.get_process_group_ranks(group)): group for group in groups}.values())
