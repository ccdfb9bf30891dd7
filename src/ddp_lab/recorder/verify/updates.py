"""Follows a script's first updates, and writes a line of sketches at each optimizer step."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_lab.core.frames import calling_line, raised_by_signal
from ddp_lab.core.runs.folder import RankFiles, RunFolder
from ddp_lab.core.runs.sketches import OptimizerStep, Replay, Shard, add_step, encode, read_replay
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.distributed.torch_private import hidden_from_compiler
from ddp_lab.recorder.imports import patch_module
from ddp_lab.recorder.verify import graph, lightning
from ddp_lab.recorder.verify.chance import Draws, random_state, remove_chance
from ddp_lab.recorder.verify.hashes import hash_of, hash_rows
from ddp_lab.recorder.verify.loaders import Loaders
from ddp_lab.recorder.verify.parameters import Parameters, Slot, instances, perturb
from ddp_lab.recorder.verify.schedule import turns_of

_SMALL_OUTPUT = 2**20  # elements


class Updates:
    """Made in every process of the script, as soon as torch is imported. Only a rank calls `follow`."""

    def __init__(self, is_reference: bool) -> None:
        self._is_reference = is_reference
        for name in lightning.CONNECTORS if is_reference else ():
            patch_module(name, lightning.fit_devices)
        remove_chance()
        # A script without a seed must start alike on both sides, and its ranks must still differ from each other.
        torch.manual_seed(int(os.environ.get("RANK", 0)))
        self._draws = Draws()
        self._loaders, self._parameters = Loaders(self._draws), Parameters()
        self._step = OptimizerStep()  # what has happened since the last line
        self._update, self._eps, self._overflows = -1, 0.0, 0
        self._stepped: set[int] = set()  # the tensors, in this update
        self._steps_in_update = [0, 0]  # the one before, and this one
        self._stepping: Optimizer | None = None
        self._pending: list[tuple[Shard, Slot, Tensor]] = []
        self._own_rates: list[tuple[dict[str, Any], Any]] = []
        self._schedulers: dict[int, list[LRScheduler]] = {}
        self._scheduler_steps: dict[int, int] = {}
        self._has_input = self._in_backward = self._has_begun = False

    def follow(self, files: RankFiles, updates: int, stop: Callable[[], object]) -> None:
        self._files, self._updates, self._stop = files, updates, stop
        replay = read_replay(RunFolder(files.folder))
        if replay is None and self._is_reference:
            add_step(files, OptimizerStep(obstacle="its host does not see the run folder"))
        self._replay = replay or Replay()
        self._loaders.planned_lengths = self._replay.lengths
        self._loaders.planned = self._replay.passes[files.rank] if files.rank < len(self._replay.passes) else []
        self._see_forward()
        self._see_backward()
        self._see_precision()
        register_optimizer_step_pre_hook(hidden_from_compiler(lambda *given: self._begins(*given), with_callees=True))
        register_optimizer_step_post_hook(hidden_from_compiler(lambda one, *_: self._ended(one), with_callees=True))

    @contextmanager
    def _safely(self) -> Iterator[None]:
        """A failure here is no fault of the script's."""
        was_paused, self._draws.is_paused = self._draws.is_paused, True
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            if raised_by_signal(error):
                raise
            self._step.obstacle = f"it cannot be sketched ({type(error).__name__}: {error})"
        finally:
            self._draws.is_paused = was_paused

    # Forward and backward

    def _see_forward(self) -> None:
        modules: Any = nn.Module
        call = modules.__call__

        def outermost_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            modules.__call__ = call  # the modules inside it, and the compiler, meet torch's own
            try:
                state = self._forward_begins(module, args, kwargs)
                result = call(module, *args, **kwargs)
                self._forward_ended(state, result)
                return result
            finally:
                modules.__call__ = outermost_call

        for method in (Updates._forward_begins, Updates._forward_ended):
            hidden_from_compiler(method, with_callees=True)
        modules.__call__ = hidden_from_compiler(outermost_call, with_callees=False)

    def _forward_begins(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Returns what shows afterwards whether it has drawn random numbers unseen."""
        if self._in_backward or not any(parameter.requires_grad for parameter in module.parameters()):
            return None
        if not torch.is_grad_enabled():
            self._loaders.last_served = None  # that batch was for evaluation
            return None
        self._draws.watch()
        with self._safely():
            if not self._has_begun and self._replay.perturbation:
                perturb(self._replay.perturbation)
            if not self._has_input:
                self._step.rows += hash_rows(args, kwargs)
        self._has_begun = self._has_input = True
        return len(self._draws.seen), random_state()

    def _forward_ended(self, state: Any, result: Any) -> None:
        if state and isinstance(result, Tensor) and not result.is_nested and result.numel() <= _SMALL_OUTPUT:
            with self._safely():
                self._step.outputs += hash_rows((result,), {})
        if state and state[0] == len(self._draws.seen) and state[1] != random_state():
            self._draws.seen.append((calling_line() or "the model", hash_of(tensors_in(result)[:1])))

    def _see_backward(self) -> None:
        backward, make_optimizer = torch.autograd.backward, Optimizer.__init__

        @functools.wraps(backward)
        def noted_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._in_backward:  # reentrant checkpointing
                return backward(tensors, *args, **kwargs)
            self._backward_begins(tensors_in(tensors))
            self._in_backward = self._draws.is_paused = True
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = self._draws.is_paused = self._has_input = False

        @functools.wraps(make_optimizer)
        def noted_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            make_optimizer(optimizer, *args, **kwargs)
            if self._update < 0 and not self._step.backwards:  # all before was the model's making, or a trial of it
                self._step, self._draws.seen, self._has_input = OptimizerStep(), [], False

        hidden_from_compiler(Updates._backward_begins, with_callees=True)
        torch.autograd.backward = hidden_from_compiler(noted_backward, with_callees=False)
        Optimizer.__init__ = noted_optimizer  # type: ignore[method-assign, assignment]

    def _backward_begins(self, roots: list[Tensor]) -> None:
        if self._update + 1 >= self._updates:
            self._stop()
        step = self._step
        step.backwards += 1
        step.fed_by.append(self._loaders.last_served)
        step.where = calling_line()
        with self._safely():
            self._eps = max(self._eps, graph.eps_of(roots))
            step.divisors.append(graph.divisors_of(roots))
            step.constants = step.constants or graph.constants_of(roots)

    def _see_precision(self) -> None:
        """A compiled graph hides its dtypes, and a skipped update calls no optimizer."""
        make_autocast, update = torch.autocast.__init__, torch.amp.GradScaler.update

        @functools.wraps(make_autocast)
        def noted_autocast(autocast: Any, *args: Any, **kwargs: Any) -> None:
            make_autocast(autocast, *args, **kwargs)
            if autocast._enabled:
                self._eps = max(self._eps, torch.finfo(autocast.fast_dtype).eps)

        @functools.wraps(update)
        def noted_update(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
            self._overflows += scaler.is_enabled() and self._step.backwards > 0
            update(scaler, *args, **kwargs)

        torch.autocast.__init__ = noted_autocast  # type: ignore[method-assign, assignment]
        torch.amp.GradScaler.update = hidden_from_compiler(noted_update, with_callees=False)  # type: ignore[method-assign, assignment]

    # The optimizer

    def _begins(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stepping is not None or getattr(optimizer, "found_inf", False):  # a fused one skips by itself
            return None
        self._stepping = optimizer
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._before(optimizer)
            return None
        calls: list[None] = []

        def closure_and_sketch() -> Any:  # as under Lightning, the gradients are made inside the step
            loss = closure()
            calls.append(None)
            if len(calls) == 1:
                self._before(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_and_sketch}

    def _before(self, optimizer: Optimizer) -> None:
        trained = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if self._update < 0 and not self._step.backwards and not any(map(_has_gradient, trained)):
            self._stepping = None  # DeepSpeed and a checkpoint's loader step on zeros, to make the optimizer's state
            return
        if self._update < 0 or self._step.backwards or self._stepped & set(map(id, trained)):
            if self._update + 1 >= self._updates:
                self._stop()
            self._update, self._stepped, self._steps_in_update = self._update + 1, set(), [self._steps_in_update[1], 0]
        self._stepped |= set(map(id, trained))
        self._steps_in_update[1] += 1
        with self._safely():
            self._see_schedule(optimizer)
            self._parameters.learn(trained)
            for group in optimizer.param_groups:
                self._sketch_group(group, getattr(optimizer, "grad_scale", None))
            for tensor in self._parameters.others(trained) if self._update == 0 == self._steps_in_update[1] - 1 else ():
                self._step.shards += [_shard(slot, tensor) for slot in self._parameters.slots_in(tensor)]
            self._step.base_rate = float(optimizer.param_groups[0].get("initial_lr", 0)) or None

    def _sketch_group(self, group: dict[str, Any], loss_scale: Tensor | None) -> None:
        rate, first = group.get("lr"), len(self._pending)
        for tensor in group["params"]:
            for slot in self._parameters.slots_in(tensor):
                shard = _shard(slot, tensor)
                shard.rate = None if rate is None else float(rate)
                shard.gradient = shard.before[0], encode([])
                if tensor.grad is not None:
                    part, values = slot.sketch(tensor.grad)
                    shard.gradient = part, encode((values if loss_scale is None else values / loss_scale).tolist())
                self._pending.append((shard, slot, tensor))
        gradients = [tensor.grad for tensor in group["params"] if tensor.grad is not None]
        self._eps = max([self._eps, *map(_eps_of_values, sorted(gradients, key=Tensor.numel)[-1:])])
        # A reference steps with the ranks' rates, so that one difference does not hide the next.
        theirs = self._replay.rates[self._update] if self._update < len(self._replay.rates) else {}
        rates = [theirs[shard.name] for shard, _, _ in self._pending[first:] if shard.name in theirs]
        if rates and rate is not None and float(rate) not in rates:
            self._own_rates.append((group, rate))
            group["lr"] = torch.full_like(rate, rates[0]) if isinstance(rate, Tensor) else rates[0]

    def _see_schedule(self, optimizer: Optimizer) -> None:
        if self._update == 0:
            self._schedulers[id(optimizer)] = [each for each in instances(LRScheduler) if _drives(each, optimizer)]
        schedulers = self._schedulers.get(id(optimizer), [])
        steps = self._step.scheduler_steps = max((getattr(each, "last_epoch", 0) for each in schedulers), default=0)
        earlier, self._scheduler_steps[id(optimizer)] = self._scheduler_steps.get(id(optimizer), steps), steps
        if not self._is_reference and self._replay.forecast_at is None and steps > earlier + 1:
            self._replay.forecast_at = self._update
        if self._update == self._replay.forecast_at and not self._replay.perturbation:
            self._step.turns = turns_of(schedulers, optimizer, steps)

    def _ended(self, optimizer: Optimizer) -> None:
        if optimizer is not self._stepping:
            return
        step, self._stepping = self._step, None
        while self._own_rates:
            group, group["lr"] = self._own_rates.pop()
        with self._safely():
            for shard, slot, tensor in self._pending:
                shard.after = _encoded(slot, tensor)
                step.shards.append(shard)
            self._loaders.report(step)
        step.update, step.eps, step.seed, step.draws = self._update, self._eps, torch.initial_seed(), self._draws.take()
        step.overflows = self._overflows + self._parameters.overflows()
        step.drew_shards = self._draws.drew_shards
        add_step(self._files, step)
        self._step, self._pending = OptimizerStep(), []
        if self._update + 1 >= self._updates and self._steps_in_update[0] == self._steps_in_update[1]:
            self._stop()


def _shard(slot: Slot, tensor: Tensor) -> Shard:
    return Shard(slot.name, list(slot.shape), torch.finfo(tensor.dtype).eps, _encoded(slot, tensor))


def _encoded(slot: Slot, tensor: Tensor) -> tuple[str, str]:
    part, values = slot.sketch(tensor)
    return part, encode(values.tolist())


def _drives(scheduler: LRScheduler, optimizer: Optimizer) -> bool:
    own = vars(scheduler).get("optimizer")
    return optimizer in (own, getattr(own, "optimizer", None))  # Accelerate and DeepSpeed wrap it


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and bool(_local(tensor.grad).any())


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _eps_of_values(gradient: Tensor) -> float:
    """A gradient that was reduced in 16 bits shows it in its values, whatever its dtype is now."""
    local = _local(gradient)
    some = local.to_dense().flatten()[:: max(1, local.numel() // 1024)]
    coarse = (dtype for dtype in (torch.bfloat16, torch.float16) if (some.to(dtype) == some).all())
    return torch.finfo(next(coarse, some.dtype) if len(some.unique()) > 8 else some.dtype).eps
