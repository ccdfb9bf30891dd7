"""DistributedDataParallel."""

from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from ddp_lab.core.frames import calling_line
from ddp_lab.distributed import torch_private
from ddp_lab.recorder.adapters.ddp.buckets import Buckets
from ddp_lab.recorder.adapters.ddp.reductions import Reductions
from ddp_lab.recorder.collectives import Call, Purpose
from ddp_lab.recorder.observer import PATCH_FRAMES, Observer
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter, Named, Patch, Replicas
from ddp_lab.recorder.weights import is_trained

# Its checks of the model, and its broadcasts of weights, buffers and bucket orders.
_UPKEEP = Purpose("ddp", is_awaited_in_cpp=True)


class Ddp(Adapter):
    modules = ("torch.nn.parallel.distributed",)

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._reductions = observer, Reductions(observer.recorder)
        self._buckets = Buckets(observer.collectives, self._reductions, observer.finiteness)

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        wrapper = module.DistributedDataParallel
        return (
            Patch(wrapper, "__init__", lambda ddp, *_: ddp.enter(_UPKEEP), cls._wrapped),
            Patch(wrapper, "_pre_forward", cls._forward_begins, cls.leave),
            Patch(wrapper, "_post_forward", after=cls._forward_ended),
        )

    def bucket_begins(self, signature: Signature, arguments: Sequence[Any], where: str | None) -> Call | None:
        return self._buckets.issuing(signature, arguments, where)

    def models(self) -> Iterable[torch.nn.Module]:
        return [model.module for model, _ in self._reductions.alive()]

    def replicas(self, step: int) -> Iterator[Replicas]:
        for model, wrapper in self._reductions.alive() if step >= 0 else ():  # they began with a broadcast
            named, ignored = model.module.named_parameters(), model.parameters_to_ignore
            parameters: Named = {name: p for name, p in named if name not in ignored and is_trained(p)}
            loose = [name for name, p in parameters.items() if wrapper.bucketed.get(name) is not p]
            moment = wrapper.last_seq, wrapper.updates_since
            yield Replicas(wrapper.group, parameters, moment, "ddp", loose, joining=torch_private.is_joining(model))

    def moving_on(self) -> None:
        self._reductions.moving_on()

    def backward_ended(self, roots: Any, where: str | None, counts: bool) -> bool:
        return self._reductions.backward_ended(roots, where, counts)

    def step_ended(self) -> int:
        return self._reductions.step_ended()

    def _wrapped(self, args: Any, outer: Purpose | None, result: Any) -> None:
        self.leave(args, outer, result)
        if result is not torch_private.FAILED:
            model, device = args[0], next(args[0].parameters()).device
            self._observer.device.adopt(device)
            group = self._observer.collectives.name_of(model.process_group, device.type == "cuda")
            self._reductions.wrapped(model, group)

    def _forward_begins(self, args: Any, kwargs: Any) -> Purpose | None:
        if wrapper := self._reductions.wrappers.get(id(args[0])):
            self._observer.forward_begins((*args[1:], kwargs), wrapper.group, id(args[0]))
        return self.enter(_UPKEEP)

    def _forward_ended(self, args: Any, _value: None, output: Any) -> None:
        if torch.is_grad_enabled() and not self._observer.in_backward:
            self._reductions.forward_ended(args[0], output, calling_line(PATCH_FRAMES))
