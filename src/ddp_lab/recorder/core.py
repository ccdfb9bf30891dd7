"""A process's recorder: its journal, its heartbeat, and the rule that recording never harms the job.

This part needs no torch, so a script's heartbeat starts before its first import.
"""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_lab.core import frames
from ddp_lab.core.runs.events import Crash, Heartbeat, Joined, Joining, Left, Process
from ddp_lab.core.runs.journal import STACK_SIGNAL, JournalFiles, JournalWriter
from ddp_lab.core.secrets import Secrets

HEARTBEAT_S = 0.25
_MESH = os.path.join("ddp_lab", "distributed", "ulysses", "mesh.py")  # where ranks wait for each other outside torch
_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
_MAX_TEXT = 20_000
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class Recorder:
    def __init__(self, folder: Path, rank: int, *, launched: bool = True, patient: bool = False) -> None:
        self.rank, self.journal = rank, JournalWriter(JournalFiles(folder, rank, os.getpid()))
        self.step, self.phase, self._patient = 0, "setup", patient
        self.spares_compiler = False  # be patient whenever torch.compile is at work, which may be at any step
        self._beating = threading.RLock()
        self.progress = 0  # whoever sees the rank get something done adds to this
        self.on_heartbeat: Callable[[], None] = lambda: None
        self.describe_waits: Callable[[Heartbeat, bool], Heartbeat] = lambda heartbeat, _has_left: heartbeat
        self._seen, self._seen_at = 0, time.monotonic()
        self._has_left = False
        self._closed = threading.Event()
        self.journal.fact(Process(time.time(), socket.gethostname(), os.getpid(), launched))
        self._heart = threading.Thread(target=self._keep_beating, name="ddp_lab heartbeat", daemon=True)
        self.safely(self._start)

    def _start(self) -> None:
        if self.journal.stack >= 0:
            # A rank that is stuck with the GIL held has no heartbeat. Its agent then asks for the stack.
            faulthandler.register(STACK_SIGNAL, self.journal.stack, chain=False)
            if not faulthandler.is_enabled():
                faulthandler.enable(self.journal.stack)
        self._beat()
        # The thread inherits the mask. Else a signal that the script has blocked would be delivered to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            self._heart.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action`. If that fails, the recording ends and the job goes on."""
        try:
            return action(*arguments)
        except (Exception, KeyboardInterrupt) as error:
            return self.failed(action, error)

    def failed(self, action: Callable[..., Any], error: BaseException) -> Any:
        """What a signal's handler raised is the script's, and goes on its way. It too may leave a record half made."""
        name = getattr(action, "func", action).__qualname__  # a partial has none of its own
        self.journal.give_up(f"{describe_error(error)}, in {name}")
        if frames.raised_by_signal(error):
            raise error

    def set_patient(self, patient: bool) -> None:
        """While any rank is patient, the job is not stopped for lack of progress."""
        if patient != self._patient:
            self._patient = patient
            self.safely(self._beat)  # at once, since the rank may be frozen before the next beat

    def joining(self, world_size: int, address: str) -> None:
        self._has_left, self.progress = False, self.progress + 1
        self.journal.fact(Joining(time.time(), world_size, address, frames.calling_line()))

    def joined(self) -> None:
        self.progress += 1
        self.journal.fact(Joined(time.time()))

    def left(self) -> None:
        if not self._has_left:
            self._has_left, self.progress = True, self.progress + 1
            self.safely(self._beat)  # a reader that sees the fact must also see the final count of collectives
            self.journal.fact(Left(time.time(), self.step, frames.calling_line()))

    def crashed(self, error: BaseException, *, fatal: bool = True) -> None:
        now, scrub = time.time(), Secrets(os.environ).scrub
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        text = scrub("".join(traceback.format_exception(error)))[-_MAX_TEXT:]
        step = None if self.phase == "setup" else self.step
        self.journal.fact(Crash(now, step, describe_error(error), text, frames.nearest_line(reversed(lines)), fatal))
        self.safely(self._beat)  # it counts what was written, so a reader can tell if the crash's record was lost

    def close(self) -> None:
        """Stop the heartbeat. A daemon thread that is inside torch when Python exits aborts the process."""
        self._closed.set()
        if self._heart.is_alive():
            self._heart.join(1.0)
        self.safely(self._beat)

    def _keep_beating(self) -> None:
        while not self._closed.wait(HEARTBEAT_S):
            self.safely(self.on_heartbeat)
            self.safely(self._beat)

    def _beat(self) -> None:
        with self._beating:
            now, progress = time.monotonic(), self.progress + len(sys.modules)  # importing is progress too
            if progress != self._seen:
                self._seen, self._seen_at = progress, now
            journal, idle_s = self.journal, round(now - self._seen_at, 2)
            heartbeat = Heartbeat(
                time.time(), progress, idle_s, self.step, self.phase, self._patient, {}, False, waits=[]
            )
            if idle_s and self.spares_compiler and _is_compiling():
                heartbeat = heartbeat._replace(patient=True)
            if idle_s:
                heartbeat = _with_stack(heartbeat)
            if (idle_s or self._has_left) and not journal.broken:
                heartbeat = self.safely(self.describe_waits, heartbeat, self._has_left) or heartbeat
            # The counts are read last: the proof of a deadlock needs them to be no older than the waits.
            journal.heartbeat(heartbeat._replace(issued=dict(journal.issued), broken=journal.broken))


def describe_error(error: BaseException) -> str:
    return Secrets(os.environ).scrub(f"{type(error).__name__}: {error}".removesuffix(": "))[:_MAX_TEXT]


def _is_compiling() -> bool:
    """On any thread, since a GPU's backward pass is compiled on one of its own."""
    stacks = (frames.walk(frame) for frame in sys._current_frames().values())
    return any(file.endswith(_COMPILERS) for stack in stacks for file, _, _ in stack)


def _with_stack(heartbeat: Heartbeat) -> Heartbeat:
    threads = {thread: frames.walk(frame) for thread, frame in sys._current_frames().items()}
    stack = frames.follow_input(threads.pop(threading.main_thread().ident or 0, []), threads.values())
    outside = next((file for file, _, _ in stack if not file.startswith(frames.PACKAGE)), "")
    is_voting = bool(stack) and stack[0][0].endswith(_MESH)
    return heartbeat._replace(
        blocked=is_voting or outside.startswith(frames.torch_folder("distributed")),
        where=frames.nearest_line((file, line) for file, line, _ in stack),
        stack=frames.describe_stack(stack),
    )
