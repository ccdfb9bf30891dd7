"""FSDP2's `fully_shard`, also on a mesh with replicas (HSDP). Its parameters are DTensors, whose adapter has those."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from ddp_lab.core.frames import calling_line
from ddp_lab.core.runs.journal import Form
from ddp_lab.distributed.instant import Instant
from ddp_lab.recorder.adapters.naming import ModuleNames
from ddp_lab.recorder.collectives import Purpose
from ddp_lab.recorder.observer import PATCH_FRAMES, Observer
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter, Patch


@dataclass(slots=True)
class _Unit:
    """The parameters that one call of fully_shard gathers and reduces together."""

    name: str
    where: str | None = None  # of its last forward pass
    forms: dict[tuple[object, ...], Form] = field(default_factory=dict)

    def purpose(self, role: str, backward: bool) -> Purpose:
        # Without a line of its own, a collective gets that of whoever issues it, which may change.
        return Purpose(role, "fsdp", self.name or None, backward, self.where, False, self.forms if self.where else None)


class Fsdp(Adapter):
    modules = ("torch.distributed.fsdp._fully_shard._fsdp_state",)

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._names = observer, ModuleNames()
        self._groups: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by a root's state
        self._units: weakref.WeakKeyDictionary[Any, _Unit] = weakref.WeakKeyDictionary()
        self._has_own_gradient = False
        self._reductions = self._reductions_before = 0  # in this backward pass, and in the last

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        state, unit = module.FSDPState, module.FSDPParamGroup
        return (
            Patch(state, "_root_pre_forward", after=cls._forward_begins),
            Patch(unit, "unshard", cls._gathering, cls.leave),
            Patch(unit, "post_backward", cls._reducing, cls._reduced),
            # On a GPU the collectives have streams of their own, and these are where the computation waits for them.
            Patch(unit, "wait_for_unshard", cls._may_wait, cls._has_waited),
            Patch(state, "_root_post_backward_final_callback", cls._will_wait, cls._has_waited),
        )

    def purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        purpose = super().purpose(signature, arguments)
        if purpose and self._has_own_gradient:  # HSDP's all-reduce, which comes next, has other ranks' in it
            self._has_own_gradient, self._reductions = False, self._reductions + 1
            if self._reductions >= self._reductions_before - 1:  # a NaN spreads to the last ones, of the first layers
                self._observer.finiteness.look_at("gradient", signature.contribution_in(arguments))
        return purpose

    def backward_ended(self, roots: Any, where: str | None, counts: bool) -> bool:
        self._reductions, self._reductions_before = 0, self._reductions or self._reductions_before
        return False  # its reductions are spread over the pass, so its end is no moment that all ranks share

    def models(self) -> Iterable[torch.nn.Module]:
        return list(self._names.models)

    def _forward_begins(self, args: Any, _value: None, _result: Any) -> None:
        """Every unit calls it."""
        state, model, inputs, keywords = args
        if state._is_root:
            group = self._groups.get(state) or self._first_forward(state, model)
            self._observer.forward_begins((*inputs, keywords), group, id(model))

    def _first_forward(self, root: Any, model: torch.nn.Module) -> str:
        units = [unit for state in root._state_ctx.all_states for unit in _units_of(state)]
        # Experts may be sharded over fewer ranks than the rest.
        ranks: list[int] = max((unit.mesh_info.mesh.mesh.flatten().tolist() for unit in units), key=len, default=[])
        group = self._groups[root] = self._observer.collectives.name_of_ranks(ranks)
        self._names.add(model, group)
        for unit in units:
            self._units[unit] = _Unit(", ".join(filter(None, map(self._names.get, unit.modules))))
        self._observer.device.adopt(root._device)
        self._observer.waits.is_on = True
        return group

    def _gathering(self, args: Any, _kwargs: Any) -> Purpose | None:
        unit, backward = self._units.get(args[0]), self._observer.in_backward
        if unit is None:  # before its first forward pass, only the script gathers it
            return self.enter(Purpose("parameters", "fsdp"))
        if not backward:
            unit.where = calling_line(PATCH_FRAMES)
        return self.enter(unit.purpose("parameters", backward))

    def _reducing(self, args: Any, _kwargs: Any) -> tuple[Purpose | None, Instant | None]:
        unit, self._has_own_gradient = self._units.get(args[0]) or _Unit(""), True
        return self.enter(unit.purpose("gradient", True)), self._observer.waits.begin()

    def _reduced(self, args: Any, value: tuple[Purpose | None, Instant | None], result: Any) -> None:
        self._has_own_gradient = False
        self._observer.waits.end(value[1])
        self.leave(args, value[0], result)

    def _may_wait(self, args: Any, _kwargs: Any) -> Instant | None:
        return None if args[0]._all_gather_result is None else self._observer.waits.begin()

    def _will_wait(self, _args: Any, _kwargs: Any) -> Instant | None:
        return self._observer.waits.begin()

    def _has_waited(self, _args: Any, began: Instant | None, _result: Any) -> None:
        self._observer.waits.end(began)


def _units_of(state: Any) -> list[Any]:
    """Up to torch 2.11 a state has at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []
