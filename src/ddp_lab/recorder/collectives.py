"""Writes down each collective before it is issued, and later that it ended."""

import functools
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_lab import torch_private
from ddp_lab.instant import Instant
from ddp_lab.recorder.core import Recorder, describe_error
from ddp_lab.recorder.device import Device
from ddp_lab.runs.events import Group

# An operator's everyday name, and which argument has the tensors that all ranks must agree on.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0),
    "allgather_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather_coalesced", 1),
    "_allgather_base_": ("all_gather_into_tensor", 1),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all_single", 1),
    "gather_": ("gather", 1),
    "recv_any_source_": ("recv", 0),
}
_MAX_SHAPES = 8
_MAX_OPEN = 1024  # of collectives whose end cannot be seen, as when C++ code waits for a receive


class Signature:
    """Where one operator keeps what the journal needs, among its arguments."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.op, self.tensors = _OPERATORS.get(name, (name.strip("_"), 0))
        position = {argument: index for index, argument in enumerate(arguments)}.get
        self.group = arguments.index("process_group")
        self.reduction, self.root, self.tag = position("reduce_op"), position("root_rank"), position("tag")
        self.peer, self.async_op = position("dst", position("src")), position("async_op")
        self.splits = position("input_split_sizes")

    def particulars(self, arguments: Sequence[Any]) -> tuple[str, str]:
        """The operation's name, and its reduction, root or tag."""
        words = [] if self.reduction is None else [_reduction_name(arguments[self.reduction])]
        words += [f"{name} {arguments[at]}" for name, at in (("root", self.root), ("tag", self.tag)) if at is not None]
        is_uneven = self.splits is not None and (arguments[self.splits] or arguments[self.splits - 1])
        return f"{self.op}_uneven" if is_uneven else self.op, " ".join(words)

    def group_in(self, arguments: Sequence[Any]) -> dist.ProcessGroup:
        group = arguments[self.group]  # an operator's is boxed, a Python group's method has the group itself
        return torch_private.unbox_group(group) if type(group) is torch.ScriptObject else group

    def is_async(self, arguments: Sequence[Any]) -> bool:
        if self.op == "monitored_barrier":
            return False
        # The dispatcher leaves out trailing arguments that have their default, which here is True.
        return self.async_op is None or len(arguments) <= self.async_op or arguments[self.async_op]


@dataclass(slots=True)
class Call:
    group: str
    seq: int
    op: str
    is_gradient: bool
    tensors: list[torch.Tensor]
    arrival: Instant
    anchor: Instant | None
    work: dist.Work | None = None
    end: Instant | None = None  # on a GPU's stream, where there is no work to ask
    boxed: Any = None

    def unbox(self) -> None:
        if self.boxed is not None:
            boxed, self.boxed = self.boxed, None
            self.work = boxed if isinstance(boxed, dist.Work) else torch_private.unbox_work(boxed)


class Collectives:
    def __init__(self, recorder: Recorder, device: Device) -> None:
        self._recorder, self._device = recorder, device
        self._names: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()
        self._known: set[str] = set()
        self._generation = 0  # torch uses its groups' names again after the default group was destroyed
        self._open: list[Call] = []
        self.anchor: Instant | None = None  # the last moment that all ranks passed together

    def name_of(self, group: dist.ProcessGroup) -> str:
        name = self._names.get(group)
        if name is None:
            name = self._names[group] = (
                f"{group.group_name}#{self._generation}" if self._generation else group.group_name
            )
            if name not in self._known:
                self._known.add(name)
                try:
                    ranks = dist.get_process_group_ranks(group)
                except (KeyError, ValueError):  # made by hand, so its members are unknown
                    ranks = []
                is_world = dist.is_initialized() and ranks == list(range(dist.get_world_size()))
                self._recorder.journal.fact(Group(name, None if is_world else ranks))
        return name

    def issuing(self, signature: Signature, arguments: Sequence[Any], role: str, where: str | None) -> Call | None:
        recorder, tensors = self._recorder, arguments[signature.tensors]
        while isinstance(tensors, list) and tensors and isinstance(tensors[0], list):
            tensors = tensors[0]
        tensors = tensors if isinstance(tensors, list) else [tensors]
        first = tensors[0] if tensors else None
        if self._device.capturing or (first is not None and torch_private.is_fake(first)):
            return None
        group = signature.group_in(arguments)
        name, (op, argument) = self.name_of(group), signature.particulars(arguments)
        if signature.tag is not None:
            peer = "*" if signature.peer is None else arguments[signature.peer]
            name += f"/{group.rank()}>{peer}" if op == "send" else f"/{peer}>{group.rank()}"
        role = role or ("async" if signature.is_async(arguments) else "")
        if first is not None:
            self._device.adopt(first.device)
        shape = dtype = ""
        if first is not None and "barrier" not in op:
            shape, dtype = _describe(tuple([tensor.shape for tensor in tensors[:_MAX_SHAPES]]), first.dtype)
        error = sys.exc_info()[1]
        handling = describe_error(error)[:200] if isinstance(error, Exception) else None

        with self._device.lock:
            seq = recorder.issued[name] = recorder.issued.get(name, 0) + 1
            call = (op, shape, dtype, argument, role)
            recorder.journal.issue(time.time(), name, seq, call, recorder.step, (where, handling))
        recorder.progress += 1
        return Call(name, seq, op, False, tensors, self._device.now(), self.anchor)

    def issuing_gradient(self, group: str, call: tuple[str, ...], where: str | None) -> Call:
        """The same for the most frequent collective, of which nearly all is known beforehand."""
        recorder = self._recorder
        with self._device.lock:
            seq = recorder.issued[group] = recorder.issued.get(group, 0) + 1
            recorder.journal.issue(time.time(), group, seq, call, recorder.step, (where, None))
        recorder.progress += 1
        return Call(group, seq, "all_reduce", True, [], self._device.now(), self.anchor)

    def group_of(self, signature: Signature, arguments: Sequence[Any]) -> str:
        return self.name_of(signature.group_in(arguments))

    def issued(self, call: Call, result: Any) -> None:
        # The work is held and asked later. A callback that is still pending at exit would abort the rank.
        call.boxed, call.tensors = result[-1] if isinstance(result, tuple) else result, []
        if not (call.is_gradient and self._device.is_cpu):  # that one's end is known when backward returns
            call.unbox()
            call.end = self._device.now() if call.work is None else None
        with self._device.lock:
            self._open.append(call)
            del self._open[:-_MAX_OPEN]

    def waited(self, work: dist.Work) -> None:
        """Python's wait has returned. gloo gives no other sign that a send, receive or reduce-scatter ended."""
        with self._device.lock:
            for call in self._open:
                if call.work is work:
                    call.work, call.end = None, self._device.now()
            self.poll()

    def gradients_ended(self) -> None:
        """A backward pass on a CPU has returned, so its all-reduces are done, and so is all before them."""
        with self._device.lock:
            if not all(call.is_gradient for call in self._open):
                self.poll()  # each of the others keeps its own Done
            now, last = time.time(), {}
            for call in self._open:
                if call.is_gradient:
                    last[call.group] = call.seq
                    arrival_ms = call.arrival.ms_since(call.anchor) if call.anchor else None
                    self._recorder.journal.done(now, call.group, call.seq, arrival_ms)
            self._open = [call for call in self._open if call.seq > last.get(call.group, 0)]

    def poll(self) -> None:
        if not self._open:
            return
        with self._device.lock:
            if self._device.capturing:
                return
            # Oldest first, and no further in a group than its first that still runs: a GPU's host is far ahead.
            running: set[str] = set()
            remaining = []
            for call in self._open:
                if call.group in running or not _has_succeeded(call):
                    remaining.append(call)
                    if call.group not in running and "reduce_scatter" not in call.op and not _has_ended(call):
                        running.add(call.group)
                    continue
                arrival_ms = call.arrival.ms_since(call.anchor) if call.anchor and call.anchor.has_passed() else None
                self._recorder.journal.done(time.time(), call.group, call.seq, arrival_ms)
                self._recorder.progress += 1
                remaining = [other for other in remaining if other.group != call.group]  # overtaken
            self._open = remaining

    def forget(self) -> None:
        """The default group is about to be destroyed, and no work may outlive it."""
        with self._device.lock:
            self.poll()
            self._open, self.anchor = [], None
            self._names.clear()
            self._generation += 1


def _reduction_name(reduction: Any) -> str:
    return torch_private.reduction_name(reduction) if type(reduction) is torch.ScriptObject else _lower(reduction.op)


@functools.cache
def _lower(kind: Any) -> str:
    return kind.name.lower()


@functools.lru_cache(maxsize=1024)
def _describe(shapes: tuple[torch.Size, ...], dtype: torch.dtype) -> tuple[str, str]:
    return ",".join("x".join(map(str, shape)) or "1" for shape in shapes), str(dtype).removeprefix("torch.")


def gradient_call(bucket: torch.Tensor) -> tuple[str, ...]:
    # A comm hook may average instead, but then on all ranks.
    return "all_reduce", *_describe((bucket.shape,), bucket.dtype), "sum", "gradient"


def _has_ended(call: Call) -> bool:
    """If only with an error, which the job may have caught."""
    return call.work is not None and call.work.is_completed()


def _has_succeeded(call: Call) -> bool:
    if not call.arrival.has_passed():
        return False
    call.unbox()
    if call.work is None:
        return call.end is not None and call.end.has_passed()
    if not call.work.is_completed():
        return False
    try:
        call.work.get_future().value()
    except Exception:  # a timeout or any other error completes a work too; without a future, only a wait tells
        return False
    return True
