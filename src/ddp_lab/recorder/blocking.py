"""Finds, for the heartbeat of an idle rank, the collectives that its training thread is blocked on.

The training thread is the main one. During a backward pass, autograd's threads count as it.
"""

import sys
import threading
import time

import torch

from ddp_lab.core import frames
from ddp_lab.core.runs.events import Blocked, Heartbeat, Held
from ddp_lab.distributed import torch_private
from ddp_lab.recorder import threads
from ddp_lab.recorder.collectives import Call, Collectives


class Blocking:
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._main = threading.main_thread().ident or 0
        self._cpu_ns, self._is_asleep = 0, False
        self._position: object = None

    def tick(self) -> None:
        """At each heartbeat. A stack cannot show whether C++ code computes or waits, but the thread's CPU time can."""
        before, self._cpu_ns = self._cpu_ns, time.clock_gettime_ns(time.pthread_getcpuclockid(self._main))
        self._is_asleep = self._cpu_ns == before

    def describe(self, heartbeat: Heartbeat, has_left: bool) -> Heartbeat:
        # The waits come first, so that a thread which was started just before one of them is not missed.
        held, waiting = self._collectives.held_threads(), set(self._collectives.awaited)
        stacks = {ident: frames.walk(frame) for ident, frame in sys._current_frames().items()}
        # A signal's handler can raise an exception just as a patch would note that its call is over.
        held = {ident: calls for ident, calls in held.items() if _is_in_a_patch(stacks.get(ident, []))}
        main, background = stacks.get(self._main, []), threads.background_threads().keys()
        in_backward = bool(main) and main[0][2] == torch_private.BACKWARD_FUNCTION
        training = (stacks.keys() - background if in_backward else set()) - {self._main} or {self._main}

        own = [call for call in self._collectives.open_calls() if call.form.thread is None]
        if training <= held.keys():
            on_host = [call for ident in training for call in held[ident]]
        elif training == {self._main} and self._is_asleep:
            on_host = _awaited_in_cpp(main, own)
        else:
            on_host = []
        waits = [Blocked(call.form.group, call.seq, call.form.on_gpu, "host") for call in on_host]
        # A host that waits for its GPU spins, so all that shows is that it stays at one line.
        stands_still, self._position = self._position == (heartbeat.progress, main), (heartbeat.progress, main)
        last = {(call.form.group, _stream_of(call)): call.seq for call in own if stands_still and call.holds_stream}
        waits += [Blocked(group, seq, True, stream) for (group, stream), seq in last.items()]
        return heartbeat._replace(
            waits=waits,
            threads=[str(thread) for thread in threads.may_issue(stacks, with_daemons=not has_left)][:4],
            blocked=heartbeat.blocked
            or bool(waiting & training)
            or (threads.is_joining(main) and bool(held or waiting)),
        )


def _is_in_a_patch(stack: frames.Stack) -> bool:
    return any(function in ("patched", "intercept") and file.startswith(frames.PACKAGE) for file, _, function in stack)


def _stream_of(call: Call) -> Held:
    stream = (call.end or call.arrival).stream
    return "default stream" if stream is None or stream == torch.cuda.default_stream(stream.device) else "side stream"


def _has_role(call: Call, role: str) -> bool:
    return call.form.is_async if role == "async" else call.form.role == role and not call.form.is_async


def _awaited_in_cpp(stack: frames.Stack, calls: list[Call]) -> list[Call]:
    """Such a wait does not say what it is for, so these are all the calls that it may be for."""
    for file, _, function in stack[:2]:  # an operator's own frame may stand above its caller's
        if (role := torch_private.WAITS_IN_CPP.get(function)) and file.startswith(frames.torch_folder()):
            return [call for call in calls if _has_role(call, role) and not call.form.on_gpu]
        if function != "__call__" or not file.startswith(frames.torch_folder()):
            break
    return []
