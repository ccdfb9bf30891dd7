"""DeepSpeed's engine, with ZeRO of any stage."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from ddp_lab.core.frames import calling_line
from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.torch_private import FAILED
from ddp_lab.recorder.adapters.naming import ModuleNames
from ddp_lab.recorder.collectives import Purpose
from ddp_lab.recorder.observer import PATCH_FRAMES, Observer
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter, Named, Patch, Replicas
from ddp_lab.recorder.weights import is_trained

_ENGINE, _STAGE_3 = "deepspeed.runtime.engine", "deepspeed.runtime.zero.stage3"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
_SCALER = "deepspeed.runtime.fp16.loss_scaler"
_UPKEEP = Purpose("deepspeed", "deepspeed")
_Scope = tuple[Purpose | None, Instant | None]


class DeepSpeed(Adapter):
    modules = (_ENGINE, _STAGE_3, _COORDINATOR, _SCALER)

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._has_scaled = self._has_divided = False  # the loss of this update
        self._observer, self._names = observer, ModuleNames()
        self._engines: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()  # and its data's group
        self._lines: weakref.WeakKeyDictionary[torch.nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._updated: weakref.ref[Any] | None = None
        self._forward_line: str | None = None  # of the last training pass; a bucket of gradients has no one module

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        if module.__name__ == _COORDINATOR:
            return [Patch(module.PartitionedParameterCoordinator, "fetch_sub_module", cls._fetching, cls._end)]
        if module.__name__ == _SCALER:
            return [Patch(module.LossScalerBase, "scale_loss", cls._scaling)]
        if module.__name__ == _STAGE_3:
            reduce = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
            return [Patch(module.DeepSpeedZeroOptimizer_Stage3, reduce, cls._reducing, cls._end)]
        engine = module.DeepSpeedEngine
        return (
            Patch(engine, "__init__", lambda self, *_: self.enter(_UPKEEP), cls._built),
            Patch(engine, "forward", cls._forward_begins),
            Patch(engine, "backward", cls._backward_begins),
            Patch(engine, "allreduce_gradients", cls._reducing, cls._end),
            Patch(module.DeepSpeedZeroOptimizer, "reduce_ipg_grads", cls._reducing, cls._end),
            Patch(engine, "_take_model_step", cls._update_begins, cls._update_ended),
        )

    def purpose(self, signature: Signature, arguments: Sequence[Any]) -> Purpose | None:
        purpose = super().purpose(signature, arguments)
        if purpose and purpose.role == "gradient" and "reduce" in signature.op:
            self._observer.finiteness.look_at("gradient", signature.contribution_in(arguments))
        return purpose

    def models(self) -> Iterable[torch.nn.Module]:
        return [engine.module for engine in self._engines]

    def shard_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return getattr(parameter, "ds_tensor", None)

    def replicas(self, step: int) -> Iterator[Replicas]:
        """Of the engine that has just updated. Optimizers that reduce by themselves, and ZenFlow, let them differ."""
        engine = self._updated() if self._updated else None
        if engine is not None and engine.enable_backward_allreduce and not getattr(engine, "zenflow", False):
            parameters: Named = {name: p for name, p in engine.module.named_parameters() if _is_whole(p)}
            group = self._observer.collectives.name_of(engine.seq_data_parallel_group)
            yield Replicas(group, parameters, (0, step + 1), "deepspeed")

    def _built(self, args: Any, outer: Purpose | None, result: Any) -> None:
        self.leave(args, outer, result)
        engine, observer = args[0], self._observer
        if result is not FAILED and getattr(engine, "seq_data_parallel_group", None) is not None:
            peers = engine.data_parallel_group
            group = self._engines[engine] = None if peers is None else observer.collectives.name_of(peers)
            self._names.add(engine.module, group)
            observer.device.adopt(torch.device(engine.device))
            observer.waits.is_on = True

    def _forward_begins(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not self._observer.in_backward:
            self._forward_line = calling_line(PATCH_FRAMES)
        self._observer.forward_begins((*args[1:], kwargs), self._engines.get(args[0]), id(args[0]))

    def _fetching(self, args: Any, _kwargs: Any) -> _Scope:
        """ZeRO-3 gathers the module's parameters, and may prefetch those of the next."""
        module, backward = args[1], self._observer.in_backward
        if not backward:
            self._lines[module] = calling_line(PATCH_FRAMES)
        return self._begin(
            Purpose("parameters", "deepspeed", self._names.get(module), backward, self._lines.get(module))
        )

    def _reducing(self, _args: Any, _kwargs: Any) -> _Scope:
        return self._begin(Purpose("gradient", "deepspeed", where=self._forward_line))

    def _backward_begins(self, _args: Any, _kwargs: Any) -> None:
        self._has_divided = True

    def _scaling(self, args: Any, _kwargs: Any) -> None:
        self._has_scaled = True
        if self._observer.figures:
            self._observer.figures.loss_scaled(args[0].loss_scale)

    def _update_begins(self, args: Any, _kwargs: Any) -> _Scope:
        """The engine stands in for its optimizer, which runs once a parameter group and before the all-gather."""
        engine = args[0]
        self._observer.update_begins(engine)
        if figures := self._observer.figures:
            figures.optimizer_begins(engine.optimizer)
            if engine.fp16_enabled() and not self._has_scaled:
                figures.gradients_divided(None)
            elif not self._has_divided:  # after the script's own loss.backward(), a hook divides
                figures.gradients_divided(engine.gradient_accumulation_steps())
        self._has_scaled = self._has_divided = False
        self._forward_line = None
        return self._begin(_UPKEEP)

    def _update_ended(self, args: Any, scope: _Scope, result: Any) -> None:
        self._end(args, scope, result)
        if result is not FAILED:
            self._updated = weakref.ref(args[0]) if args[0] in self._engines else None
            self._observer.update_ended(args[0], skipped=not args[0].was_step_applied())
            if self._observer.trace:
                self._observer.trace.optimizer_returned()

    def _begin(self, purpose: Purpose) -> _Scope:
        return self.enter(purpose), self._observer.waits.begin()

    def _end(self, args: Any, scope: _Scope, result: Any) -> None:
        self._observer.waits.end(scope[1])
        self.leave(args, scope[0], result)


def _is_whole(parameter: torch.Tensor) -> bool:
    """Neither a shard of ZeRO-3 nor an expert's."""
    return is_trained(parameter) and not hasattr(parameter, "ds_id") and getattr(parameter, "allreduce", True)
