"""Writes down each collective before it is issued, and later that it ended."""

import functools
import sys
import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddp_lab.core import frames
from ddp_lab.core.runs.events import Callers, Group, Race
from ddp_lab.core.runs.journal import Form, form_of
from ddp_lab.distributed import torch_private
from ddp_lab.distributed.instant import Instant
from ddp_lab.recorder.core import Recorder, describe_error
from ddp_lab.recorder.device import Device
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.threads import Background, issuing_thread

_SHAPE, _MAX_SHAPES = attrgetter("shape"), 8
_MAX_OPEN = 1024  # of collectives whose end cannot be seen, as when C++ code waits for a receive
_NO_PURPOSE: tuple[object, ...] = ("", None, False, False)  # an Issue's fields from `framework` to `overlaps`
_MAX_CALLERS = 1024  # different stacks
_TAG_CHANNELS = 61  # messages with different tags overtake each other, but a tag may also be the step's number


class Purpose(NamedTuple):
    """What a framework issues a collective for. The fields up to `where` are an Issue's."""

    role: str
    framework: str = "ddp"
    module: str | None = None
    backward: bool = False
    where: str | None = None  # None: the line that issues it
    is_awaited_in_cpp: bool = False  # so it blocks, although the operator is asynchronous
    # For a module that gathers and scatters its shards alike in every step: the collectives seen so far.
    forms: dict[tuple[object, ...], Form] | None = None


@dataclass(slots=True)
class Call:
    form: Form
    seq: int
    arrival: Instant
    anchor: Instant | None
    boxed: Any = None
    work: dist.Work | None = None
    end: Instant | None = None  # on a GPU's stream, where there is no work to ask
    verdict: Any = None  # NCCL's, kept in place of a work, which would keep its tensors
    was_awaited: bool = False  # by the training thread
    wait_began: Instant | None = None  # where waits are measured
    ends_with_backward: bool = False  # on a CPU, the backward pass does not return before it has ended

    @property
    def holds_stream(self) -> bool:
        return self.form.on_gpu and (self.was_awaited or not self.form.is_async)

    def unbox(self) -> None:
        if self.boxed is not None:
            boxed, self.boxed = self.boxed, None
            self.work = boxed if isinstance(boxed, dist.Work) else torch_private.unbox_work(boxed)


class Collectives:
    def __init__(self, recorder: Recorder, device: Device) -> None:
        self._recorder, self._device = recorder, device
        self._names: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.members: dict[str, Sequence[int]] = {}  # by a group's name
        self._callers: dict[Any, int] = {}  # the id of each stack
        self._generation = 0  # torch uses its groups' names again after the default group was destroyed
        self._open: list[Call] = []  # any thread may append; all other changes need the device's lock
        self.anchor: Instant | None = None  # the last moment that all ranks passed together
        self._has_raced = False
        self._main = threading.main_thread().ident
        self._batch: list[Call] | None = None  # the sends and receives of a batch that has no work yet
        self._without_verdicts: set[str] = set()  # groups that need not be asked again
        # By thread: the operator that it is inside, and the work that it waits for; None if that has a timeout.
        self._inside: dict[int, Call] = {}
        self.awaited: dict[int, dist.Work | None] = {}

    def name_of(self, group: dist.ProcessGroup, on_gpu: bool = False) -> str:
        names = self._names.get(group)
        if names is None:
            names = self._names[group] = self._name(group)
        return names[on_gpu]

    def _name(self, group: dist.ProcessGroup) -> tuple[str, str]:
        """For CPU and for GPU tensors. With "cpu:gloo,cuda:nccl", each kind has an order of its own."""
        name = f"{group.group_name}#{self._generation}" if self._generation else group.group_name
        try:
            ranks, config = dist.get_process_group_ranks(group), dist.get_backend_config(group)
        except (KeyError, ValueError):  # made by hand, so its members are unknown
            ranks, config = [], ""
        is_mixed = len({pair.partition(":")[2] for pair in config.split(",")}) > 1
        names = (name, f"{name}@gpu" if is_mixed else name)
        for each in names:
            self._declare(each, ranks)
        return names

    def name_of_ranks(self, ranks: list[int]) -> str:
        """For ranks that belong together, although no one process group has them all."""
        ranks = sorted(ranks)
        self._declare(name := f"mesh{zlib.crc32(repr(ranks).encode()):08x}", ranks)
        return name

    def _declare(self, name: str, ranks: list[int]) -> None:
        if name not in self.members:
            self.members[name] = ranks
            is_world = dist.is_initialized() and ranks == list(range(dist.get_world_size()))
            self._recorder.journal.fact(Group(name, None if is_world else ranks))

    def describe(
        self,
        signature: Signature,
        arguments: Sequence[Any],
        tensors: list[torch.Tensor],
        on_gpu: bool,
        purpose: Purpose | None,
        where: str | None,
        thread: Background | None,
    ) -> Form:
        group = signature.group_in(arguments)
        name, (op, argument, is_async) = self.name_of(group, on_gpu), signature.particulars(arguments)
        if signature.tag is not None:
            peer = "*" if signature.peer is None else arguments[signature.peer]
            name += f"/{group.rank()}>{peer}" if op == "send" else f"/{peer}>{group.rank()}"
            if not on_gpu and (tag := arguments[signature.tag] % _TAG_CHANNELS):  # NCCL ignores tags
                name += f":{tag}"
        elif signature.tensors is None:  # it may not even be a collective, so it must not shift the group's count
            name += "/?"
        error = sys.exception()
        handling = describe_error(error)[:200] if isinstance(error, Exception) else None
        is_told = purpose is not None and (purpose.module is not None or purpose.role == "gradient")
        callers = None if is_told else self._id_of(frames.callers())
        if purpose is None:
            role, details = "async" if is_async else "", (*_NO_PURPOSE, callers)
        else:
            role, details = purpose.role, (*purpose[1:4], is_async and not purpose.is_awaited_in_cpp, callers)
        dtype, shapes = tensors[0].dtype if tensors else None, map(_SHAPE, tensors[:_MAX_SHAPES])
        return _form(name, op, argument, role, details, where, handling, thread, on_gpu, dtype, *shapes)

    def _id_of(self, stack: tuple[tuple[str, int, str], ...]) -> int | None:
        if stack and stack not in self._callers and len(self._callers) < _MAX_CALLERS:
            lines = frames.describe_stack(stack, most=64)
            self._callers[stack] = zlib.crc32(repr(lines).encode())
            self._recorder.journal.fact(Callers(self._callers[stack], lines))
        return self._callers.get(stack)

    def describe_bucket(self, group: dist.ProcessGroup, bucket: torch.Tensor, where: str | None) -> Form:
        name, on_gpu = self.name_of(group, bucket.is_cuda), bucket.is_cuda
        # A comm hook may average instead, but then on all ranks.
        return _form(name, "all_reduce", "sum", "gradient", (), where, None, None, on_gpu, bucket.dtype, bucket.shape)

    def issuing(self, form: Form, is_timed: bool = True) -> Call:
        recorder = self._recorder
        recorder.progress += 1
        gpu, anchor = (self._device.gpu, self.anchor) if is_timed else (None, None)
        call = Call(form, recorder.journal.issue(form, recorder.step), Instant(gpu), anchor)
        if self.awaited and not self._has_raced:
            self._note_race(call)
        self._inside[get_ident()] = call
        return call

    def _note_race(self, call: Call) -> None:
        form, works = call.form, [work for work in self.awaited.copy().values() if work is not None]
        for other in self._open[:]:
            is_rival = other.form.group == form.group and other.form.thread != form.thread and not other.form.is_async
            if is_rival and any(other.work is work for work in works) and not _has_ended(other):
                self._has_raced = True
                self._recorder.journal.fact(Race(self._recorder.step, form.group, call.seq))
                return

    def issued(self, call: Call, result: Any) -> None:
        self._inside.pop(get_ident(), None)
        if result is torch_private.FAILED:
            return
        gpu = self._device.gpu
        if result is None and gpu is None and not self._open:  # it has blocked until its end
            self._done(call)
            return
        # The work is held and asked later. A callback that is still pending at exit would abort the rank.
        call.boxed = result[-1] if type(result) is tuple else result
        if gpu is not None or not call.ends_with_backward:
            call.unbox()
            if call.form.op in ("send", "recv") and self._is_stand_in(call):
                call.work = None
                if self._batch is not None:
                    self._batch.append(call)
                    return
            call.end = Instant(gpu) if call.work is None else None
        self._open.append(call)

    def _is_stand_in(self, call: Call) -> bool:
        """For a send or receive that it has only queued, NCCL gives no work, or one that is complete from the start."""
        return call.work is None or (call.work.is_completed() and self._verdict(call) is None)

    def batch_begins(self) -> None:
        self._batch = []

    def batch_ended(self, work: Any) -> None:
        calls, self._batch = self._batch or [], None
        for call in calls if work is not torch_private.FAILED else ():
            call.work, call.end = work, Instant(self._device.gpu) if work is None else None
            self._open.append(call)

    def waited(self, work: dist.Work) -> None:
        """Python's wait has returned. gloo gives no other sign that a send, receive or reduce-scatter ended."""
        with self._device.lock:
            for call in self._open:
                if call.work is work:
                    if call.form.on_gpu:  # only its stream waits, which a timeout releases too
                        call.verdict = self._verdict(call)
                        call.was_awaited = get_ident() == self._main or issuing_thread() is None
                    call.work, call.end = None, Instant(self._device.gpu)
            self.poll()

    def open_calls(self) -> list[Call]:
        with self._device.lock:
            return self._open[:]

    def held_threads(self) -> dict[int, list[Call]]:
        """The threads that wait without a timeout of their own, and for which calls."""
        held = {thread: [call] for thread, call in self._inside.copy().items() if call.form.op != "monitored_barrier"}
        for thread, work in self.awaited.copy().items():
            calls = [call for call in self.open_calls() if work is not None and call.work is work]
            if calls and not _has_ended(calls[0]):
                held[thread] = calls
        return held

    def gradients_ended(self) -> None:
        """A backward pass on a CPU has returned, so its all-reduces are done, and so is all before them."""
        with self._device.lock:
            for call in self._open:
                if not call.ends_with_backward:
                    self.poll()  # each of the others keeps its own Done
                    break
            calls, remaining = self._open[:], []
            for call in calls:
                if not call.ends_with_backward:
                    remaining.append(call)
                else:
                    self._done(call)
                    remaining = remaining and _not_overtaken(remaining, call)
            self._open[: len(calls)] = remaining

    def poll(self) -> None:
        if not self._open:
            return
        with self._device.lock:
            if self._device.capturing:
                return
            # Oldest first, and no further in a group than its first that still runs: a GPU's host is far ahead.
            running: set[str] = set()
            calls, remaining = self._open[:], []
            for call in calls:
                group = call.form.group
                if group in running or not self._has_succeeded(call):
                    remaining.append(call)
                    if group not in running and not _may_have_ended(call):
                        running.add(group)
                else:
                    self._done(call)
                    remaining = remaining and _not_overtaken(remaining, call)
            self._open[: len(calls)] = remaining[-_MAX_OPEN:]

    def forget(self) -> None:
        """The default group is about to be destroyed, and no work may outlive it."""
        with self._device.lock:
            self.poll()
            self._open, self.anchor = [], None
            self._names.clear()
            self.awaited.clear()
            self._generation += 1

    def _has_succeeded(self, call: Call) -> bool:
        """A timeout or any other error completes a work too."""
        if not call.arrival.has_passed():
            return False
        call.unbox()
        if call.work is None:
            return call.end is not None and call.end.has_passed() and not _is_adverse(call.verdict)
        if not call.work.is_completed():
            return False
        if (verdict := self._verdict(call)) is not None:
            return not _is_adverse(verdict)
        try:
            call.work.get_future().value()
        except Exception as error:  # without a future, only a wait tells
            if frames.raised_by_signal(error):
                raise
            return False
        return True

    def _verdict(self, call: Call) -> Any:
        """A future of how NCCL's work ended. Its ordinary future is complete from the start, and never fails."""
        if call.work is not None and call.form.group not in self._without_verdicts:
            with suppress(RuntimeError):
                return call.work.get_future_result()  # type: ignore[attr-defined]
            if "/" not in call.form.group or not call.form.on_gpu:  # NCCL's stand-ins have none, but its other works do
                self._without_verdicts.add(call.form.group)
        return None

    def _done(self, call: Call) -> None:
        anchor, recorder = call.anchor, self._recorder
        recorder.progress += 1
        recorder.journal.done(
            call.form, call.seq, call.arrival.ms_since(anchor) if anchor and anchor.has_passed() else None
        )


@functools.lru_cache(maxsize=4096)
def _form(
    group: str,
    op: str,
    argument: str,
    role: str,
    details: tuple[object, ...],
    where: str | None,
    handling: str | None,
    thread: Background | None,
    on_gpu: bool,
    dtype: torch.dtype | None,
    *shapes: torch.Size,
) -> Form:
    shape = kind = ""
    if dtype is not None and "barrier" not in op:
        shape, kind = ",".join("x".join(map(str, each)) or "1" for each in shapes), str(dtype).removeprefix("torch.")
    return form_of(group, op, shape, kind, argument, role, where, handling, thread, on_gpu, details)


def _not_overtaken(calls: list[Call], ended: Call) -> list[Call]:
    return [call for call in calls if call.form.group != ended.form.group]


def _may_have_ended(call: Call) -> bool:
    """gloo shows a reduce-scatter's end only to a wait."""
    return ("reduce_scatter" in call.form.op and not call.form.on_gpu) or _has_ended(call)


def _has_ended(call: Call) -> bool:
    """If only with an error, which the job may have caught."""
    return call.work is not None and call.work.is_completed()


def _is_adverse(verdict: Any) -> bool:
    return verdict is not None and verdict.done() and verdict.value() != 0  # WorkResult.SUCCESS
