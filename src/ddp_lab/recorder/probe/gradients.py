"""Notes when each gradient becomes ready, in every backward pass that reduces."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.runs.probes import Backward, Gradient, Model
from ddp_lab.distributed import torch_private
from ddp_lab.distributed.instant import Instant

_KEPT_STEPS = 15


@dataclass
class _Pass:
    began: Instant
    cpu_s: float
    ready: dict[tuple[int, int], Instant] = field(default_factory=dict)  # by model and gradient
    cores: float = 0.0
    ended: Instant | None = None


@dataclass
class _Followed:
    wrapper: "weakref.ref[DistributedDataParallel]"  # weak, since one that outlives its process group can deadlock
    gradients: list[Gradient]
    own_caps_mb: list[float]


class GradientTimes:
    def __init__(self) -> None:
        self._followed: list[_Followed] = []
        self._device = torch.device("cpu")
        self._current: _Pass | None = None
        self._reducing: set[int] = set()
        self._passes: list[_Pass] = []
        self._steps: deque[tuple[int, list[_Pass]]] = deque(maxlen=_KEPT_STEPS)
        self._time_backward_passes()

    def follow(self, wrapper: DistributedDataParallel, own_caps_mb: Sequence[float]) -> None:
        gradients = []
        for index, (parameter, sparse) in enumerate(torch_private.bucketed_parameters(wrapper)):
            self._device = parameter.device
            gradients.append(Gradient(parameter.nbytes, dtype_name(parameter), str(parameter.device), sparse))
            parameter.register_post_accumulate_grad_hook(functools.partial(self._ready, len(self._followed), index))
        self._followed.append(_Followed(weakref.ref(wrapper), gradients, list(own_caps_mb)))

    def step_ended(self, step: int, measured: bool) -> None:
        passes, self._passes = self._passes, []
        if measured:
            self._steps.append((step, passes))

    def trained(self) -> dict[int, DistributedDataParallel]:
        """The wrappers that reduced in a measured step, by their number."""
        numbers = {model for _, passes in self._steps for backward in passes for model, _ in backward.ready}
        return {n: wrapper for n in sorted(numbers) if (wrapper := self._followed[n].wrapper()) is not None}

    def models(self) -> list[Model]:
        return [
            Model(
                self._followed[number].gradients,
                self._followed[number].own_caps_mb,
                rebuilds=wrapper.static_graph or not wrapper.find_unused_parameters,
                rebuilt=torch_private.rebuilt_buckets(wrapper),
                copies_back=not wrapper.gradient_as_bucket_view,
                skips_unused=wrapper.skip_all_reduce_unused_params,
            )
            for number, wrapper in self.trained().items()
        ]

    def backwards(self) -> list[Backward]:
        # An idle GPU passes an event as soon as the host records it, which ties the two clocks together.
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now, numbers = Instant(self._device), list(self.trained())
        return [self._describe(step, backward, numbers, now) for step, passes in self._steps for backward in passes]

    def _describe(self, step: int, backward: _Pass, numbers: list[int], now: Instant) -> Backward:
        assert backward.ended is not None
        ended, ended_s = backward.ended, now.host_s - now.ms_since(backward.ended) / 1e3
        moments = [[backward.ready.get((n, i)) for i in range(len(self._followed[n].gradients))] for n in numbers]
        moments = [model if any(model) else [] for model in moments]
        return Backward(
            step,
            ready_ms=[[round(-ended.ms_since(m), 4) if m else None for m in model] for model in moments],
            queued_ms=[[round((m.host_s - ended_s) * 1e3, 4) if m else None for m in model] for model in moments],
            cores=round(backward.cores, 3),
        )

    def _ready(self, model: int, index: int, _parameter: torch.Tensor) -> None:
        backward = self._current
        if backward is not None and model in self._reducing:
            backward.ready[model, index] = now = Instant(self._device)
            if self._device.type == "cpu":
                backward.cores = (time.process_time() - backward.cpu_s) / (now.host_s - backward.began.host_s)

    def _time_backward_passes(self) -> None:
        original = torch.autograd.backward

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> None:
            if self._current is not None:  # reentrant checkpointing
                return original(*args, **kwargs)
            # DDP leaves this true after a forward pass whose backward pass will reduce.
            wrappers = enumerate(followed.wrapper() for followed in self._followed)
            self._reducing = {
                n for n, wrapper in wrappers if wrapper is not None and wrapper.require_forward_param_sync
            }
            self._current = backward = _Pass(Instant(None), time.process_time())
            try:
                original(*args, **kwargs)
            finally:
                self._current = None
            if backward.ready:
                backward.ended = Instant(self._device)
                self._passes.append(backward)
            return None

        torch.autograd.backward = torch_private.hidden_from_compiler(timed, with_callees=False)
        torch_private.hidden_from_compiler(GradientTimes._ready, with_callees=True)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
