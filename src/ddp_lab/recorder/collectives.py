"""Writes down each collective before it is issued, and later that it ended."""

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
from ddp_lab.nested import tensors_in
from ddp_lab.recorder.core import Recorder, describe_error
from ddp_lab.recorder.device import Device
from ddp_lab.runs.events import Done, Group, Issue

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

    def is_async(self, arguments: Sequence[Any]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default, which here is True.
        return self.async_op is None or len(arguments) <= self.async_op or arguments[self.async_op]


@dataclass
class Call:
    issue: Issue
    tensors: list[torch.Tensor]
    arrival: Instant
    anchor: Instant | None
    work: dist.Work | None = None
    end: Instant | None = None  # on a GPU's stream, where there is no work to ask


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
        recorder, op = self._recorder, signature.op
        tensors = list(tensors_in(arguments[signature.tensors]))
        if self._device.capturing or any(tensor.is_meta or hasattr(tensor, "fake_mode") for tensor in tensors):
            return None
        group = torch_private.unbox_group(arguments[signature.group])
        name, details = self.name_of(group), []
        if signature.tag is not None:
            peer = "*" if signature.peer is None else arguments[signature.peer]
            name += f"/{group.rank()}>{peer}" if op == "send" else f"/{peer}>{group.rank()}"
            details.append(f"tag {arguments[signature.tag]}")
        if signature.reduction is not None:
            details.append(torch_private.reduction_name(arguments[signature.reduction]))
        if signature.root is not None:
            details.append(f"root {arguments[signature.root]}")
        if signature.splits is not None and (arguments[signature.splits] or arguments[signature.splits - 1]):
            op += "_uneven"
        if tensors:
            self._device.adopt(tensors[0].device)
        shown = [] if "barrier" in op else tensors[:_MAX_SHAPES]
        shape = ",".join("x".join(map(str, tensor.shape)) or "1" for tensor in shown)
        dtype = str(shown[0].dtype).removeprefix("torch.") if shown else ""
        if not role and op != "monitored_barrier" and signature.is_async(arguments):
            role = "async"
        error = sys.exc_info()[1]
        handling = describe_error(error)[:200] if isinstance(error, Exception) else None

        with self._device.lock:
            seq = recorder.issued[name] = recorder.issued.get(name, 0) + 1
            issue = Issue(
                round(time.time(), 6),
                name,
                seq,
                op,
                shape,
                dtype,
                " ".join(details),
                role,
                recorder.step,
                where,
                handling,
            )
            recorder.journal.event(issue)
        recorder.progress += 1
        return Call(issue, tensors, self._device.now(), self.anchor)

    def issued(self, call: Call, result: Any) -> None:
        # The work is held and asked later. A callback that is still pending at exit would abort the rank.
        boxed = result[-1] if isinstance(result, tuple) else result
        call.work = None if boxed is None else torch_private.unbox_work(boxed)
        if call.work is None:
            call.end = self._device.now()
        call.tensors = []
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

    def poll(self) -> None:
        with self._device.lock:
            if self._device.capturing or not self._open:
                return
            # Oldest first, and no further in a group than its first that still runs: a GPU's host is far ahead.
            running: set[str] = set()
            remaining = []
            for call in self._open:
                if call.issue.group in running or not _has_succeeded(call):
                    remaining.append(call)
                    if "reduce_scatter" not in call.issue.op:
                        running.add(call.issue.group)
                    continue
                arrival_ms = (
                    round(call.arrival.ms_since(call.anchor), 3) if call.anchor and call.anchor.has_passed() else None
                )
                self._recorder.journal.event(Done(round(time.time(), 6), call.issue.group, call.issue.seq, arrival_ms))
                self._recorder.progress += 1
                remaining = [other for other in remaining if other.issue.group != call.issue.group]  # overtaken
            self._open = remaining

    def forget(self) -> None:
        """The default group is about to be destroyed, and no work may outlive it."""
        with self._device.lock:
            self.poll()
            self._open, self.anchor = [], None
            self._names.clear()
            self._generation += 1


def _has_succeeded(call: Call) -> bool:
    if not call.arrival.has_passed():
        return False
    if call.work is None:
        return call.end is not None and call.end.has_passed()
    if not call.work.is_completed():
        return False
    try:
        call.work.get_future().value()
    except RuntimeError:  # a timeout or a lost peer completes a work too; without a future, only a wait tells
        return False
    return True
