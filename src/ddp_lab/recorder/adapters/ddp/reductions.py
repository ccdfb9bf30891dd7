"""Follows each DDP wrapper from its forward passes to the reduction of its gradients."""

import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.runs.events import Dropped, Unreduced
from ddp_lab.distributed import torch_private
from ddp_lab.distributed.nested import tensors_in
from ddp_lab.recorder.core import Recorder

_MAX_NAMES = 32
_MAX_FORWARDS = 256


@dataclass(slots=True)
class _Forward:
    """A training forward pass whose backward should reduce."""

    where: str | None
    used: bool = True  # unless it is being followed, and no gradient has come

    def follow(self, nodes: list[Any]) -> None:
        self.used = not nodes
        for node in nodes:
            # In torch 2.11 a custom Function's node dies with its output, and then no gradient can come.
            with suppress(RuntimeError):
                node.register_prehook(self._mark)

    def _mark(self, _gradients: object) -> None:
        self.used = True


@dataclass
class Wrapper:
    model: "weakref.ref[DistributedDataParallel]"  # weak, since one that outlives its process group can deadlock
    group: str
    bucketed: dict[str, torch.Tensor]  # as they were when it was wrapped
    forwards: list[_Forward] = field(default_factory=list)  # since the last reduction
    nodes: list[Any] = field(default_factory=list)  # of the only one so far, until a backward or another comes
    reductions: int = 0  # in this step
    last_seq: int = 0  # of the last gradient all-reduce
    updates_since: int = 0
    unreduced: Unreduced | None = None  # another backward pass may yet complete it


class Reductions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By id. It is replaced and never changed, since a garbage collection can run at any time.
        self.wrappers: dict[int, Wrapper] = {}
        self.seqs: dict[str, int] = {}  # of this backward pass's gradient all-reduces

    @property
    def are_due(self) -> bool:
        return any(wrapper.forwards for wrapper in self.wrappers.values())

    def wrapped(self, model: DistributedDataParallel, group: str) -> None:
        key = id(model)

        def forget(_model: object) -> None:
            self.wrappers = {other: wrapper for other, wrapper in self.wrappers.items() if other != key}

        bucketed = {
            name: p
            for name, p in model.module.named_parameters()
            if p.requires_grad and name not in model.parameters_to_ignore
        }
        self.wrappers = self.wrappers | {key: Wrapper(weakref.ref(model, forget), group, bucketed)}

    def alive(self) -> list[tuple[DistributedDataParallel, Wrapper]]:
        return [(model, wrapper) for wrapper in self.wrappers.values() if (model := wrapper.model()) is not None]

    def forward_ended(self, model: DistributedDataParallel, output: Any, where: str | None) -> None:
        wrapper = self.wrappers.get(id(model))
        if wrapper is None or not model.require_backward_grad_sync:
            return
        if wrapper.reductions and next(iter(wrapper.bucketed.values())).grad is None:
            wrapper.reductions = 0  # the last gradient was used and cleared, as by sharpness-aware minimisation
        forward, nodes = _Forward(where), []
        for tensor in tensors_in(output)[:8] if model.training else ():
            if (node := tensor.grad_fn) is not None:
                nodes.append(node)
        # Hooks are slow, and needed only to tell several forward passes apart.
        if wrapper.forwards:
            forward.follow(nodes)
        else:
            wrapper.nodes = nodes
        wrapper.forwards = [*wrapper.forwards[-_MAX_FORWARDS:], forward]

    def backward_ended(self, roots: Any, where: str | None, counts: bool) -> bool:
        seqs, self.seqs, step = self.seqs, {}, self._recorder.step
        for wrapper in self.wrappers.values():
            if not wrapper.forwards or (model := wrapper.model()) is None:
                continue
            if torch_private.has_incomplete_reduction(model):
                names = _without_gradient(model, wrapper, roots)
                record = Unreduced(time.time(), step, names[:_MAX_NAMES], len(names), where)
                wrapper.unreduced = record if names else None
                continue
            wrapper.unreduced, last = None, wrapper.forwards[-1]
            if wrapper.group not in seqs or not (last.used or any(forward.used for forward in wrapper.forwards)):
                continue
            wrapper.last_seq, wrapper.updates_since = seqs[wrapper.group], 0
            wrapper.reductions += counts
            # A forward pass from another line is for logging or the like, and was never meant for training.
            earlier = wrapper.forwards[:-1] if last.used else None
            if dropped := earlier and sum(not forward.used and forward.where == last.where for forward in earlier):
                self._recorder.journal.event(
                    Dropped(time.time(), step, wrapper.group, wrapper.last_seq, dropped, last.where)
                )
            wrapper.forwards, wrapper.nodes = [], []
        return bool(seqs)

    def moving_on(self) -> None:
        """A bucket that is incomplete now will stay so."""
        for wrapper in self.wrappers.values():
            if wrapper.nodes:  # holding them longer would keep an abandoned graph's memory
                wrapper.forwards[0].follow(wrapper.nodes)
                wrapper.nodes = []
            if wrapper.unreduced is not None:
                self._recorder.journal.event(wrapper.unreduced)
                wrapper.unreduced = None

    def step_ended(self) -> int:
        self.moving_on()
        most = 0
        for wrapper in self.wrappers.values():
            most = max(most, wrapper.reductions)
            wrapper.reductions, wrapper.updates_since = 0, wrapper.updates_since + 1
        return most


def _without_gradient(model: DistributedDataParallel, wrapper: Wrapper, roots: Any) -> list[str]:
    """The bucketed parameters that the graph of this backward pass does not reach."""
    reached, seen = set(), set()
    frontier: list[Any] = [root.grad_fn for root in tensors_in(roots)]
    while frontier:
        node = frontier.pop()
        if node is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            frontier += [successor for successor, _ in node.next_functions]
    current = dict(model.module.named_parameters())
    missed = {
        name if current.get(name) is p else f"{name} (replaced after wrapping)": p
        for name, p in wrapper.bucketed.items()
        if not (id(p) in reached and p.requires_grad)
    }
    # Reentrant checkpointing hides parameters from the graph, but they do get a gradient.
    return [name for name, p in missed.items() if p.grad is None] or list(missed)
