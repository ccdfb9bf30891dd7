"""The older FullyShardedDataParallel, which Lightning and Accelerate still use."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab.core.frames import calling_line
from ddp_lab.recorder.adapters.naming import ModuleNames
from ddp_lab.recorder.collectives import Purpose
from ddp_lab.recorder.observer import PATCH_FRAMES, Observer
from ddp_lab.recorder.parallelism import Adapter, Named, Patch, Replicas
from ddp_lab.recorder.weights import is_readable

_WRAPPER, _RUNTIME = "torch.distributed.fsdp.fully_sharded_data_parallel", "torch.distributed.fsdp._runtime_utils"


class Fsdp1(Adapter):
    modules = (_WRAPPER, _RUNTIME)

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._names = observer, ModuleNames()
        self._groups: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()  # by root
        self._lines: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()  # by flat parameter

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        if module.__name__ == _WRAPPER:
            return [Patch(module.FullyShardedDataParallel, "forward", cls._forward_begins)]
        return (
            Patch(module.FlatParamHandle, "_all_gather_flat_param", cls._gathering, cls.leave),
            Patch(module, "_reduce_grad", cls._reducing, cls.leave),
        )

    def models(self) -> Iterable[torch.nn.Module]:
        return list(self._groups)

    def replicas(self, step: int) -> Iterator[Replicas]:
        """Each wrapper has one flat parameter. Its shard is the same across hosts, or without sharding everywhere."""
        shards: dict[dist.ProcessGroup, Named] = defaultdict(dict)
        for wrapper in (module for root in self._groups for module in root.modules()):
            if (handle := vars(wrapper).get("_handle")) is not None and handle.flat_param.requires_grad:
                whole_in = None if handle.uses_sharded_strategy else handle.process_group
                group = getattr(wrapper, "_inter_node_pg", whole_in)
                if group is not None and group.size() > 1 and is_readable(shard := handle.flat_param._local_shard):
                    shards[group][f"the parameters of {self._names.get(wrapper)}"] = shard
        for group, named in shards.items():
            yield Replicas(self._observer.collectives.name_of(group), named, (0, step + 1), "fsdp")

    def _forward_begins(self, args: Any, kwargs: Any) -> None:
        wrapper, *inputs = args
        if wrapper._handle is not None and not self._observer.in_backward:
            self._lines[wrapper._handle] = calling_line(PATCH_FRAMES)
        if wrapper._is_root is not False:  # None until the first pass, in which the root comes first
            group = self._groups.get(wrapper) or self._first_forward(wrapper)
            self._observer.forward_begins((*inputs, kwargs), group, id(wrapper))

    def _first_forward(self, root: Any) -> str:
        is_hybrid = getattr(root, "_inter_node_pg", None) is not None
        size = root.process_group.size() * (root._inter_node_pg.size() if is_hybrid else 1)
        peers = dist.group.WORLD if size == dist.get_world_size() else root.process_group
        group = self._groups[root] = self._observer.collectives.name_of(peers)  # type: ignore[arg-type]
        self._names.add(root, group)
        self._observer.device.adopt(root.compute_device)
        return group

    def _gathering(self, args: Any, _kwargs: Any) -> Purpose | None:
        return self._serve(args[0], "parameters")

    def _reducing(self, args: Any, _kwargs: Any) -> Purpose | None:
        return self._serve(args[1], "gradient")

    def _serve(self, handle: Any, role: str) -> Purpose | None:
        """Outside a pass, as for a state_dict, the line is the caller's own."""
        is_in_pass = handle._training_state.name not in ("IDLE", "SUMMON_FULL_PARAMS")
        name, where = self._names.get(handle._fully_sharded_module), self._lines.get(handle) if is_in_pass else None
        return self.enter(Purpose(role, "fsdp", name, self._observer.in_backward, where))
