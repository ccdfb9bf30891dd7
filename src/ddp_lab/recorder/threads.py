"""Tells the training thread from a script's other threads, and knows the line that set each of those to work."""

import concurrent.futures.thread
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from ddp_lab.core import frames

_ORIGIN = "_ddp_lab_origin"  # on a thread or a future, so that it goes with them
_HAS_ISSUED = "_ddp_lab_has_issued"


class Background(NamedTuple):
    """A thread that Python code started. The main thread and autograd's are none."""

    name: str
    origin: str | None  # the line that started it, or that gave it its task

    def __str__(self) -> str:
        return self.name + (f", set to work at {self.origin}" if self.origin else "")


def background_threads() -> dict[int | None, threading.Thread]:
    """By their ids. `threading.current_thread()` would add autograd's threads to the script's list of threads."""
    main = threading.main_thread()
    return {t.ident: t for t in threading.enumerate() if t is not main and type(t).__name__ != "_DummyThread"}


def issuing_thread() -> Background | None:
    """The caller's thread, which is about to issue a collective."""
    thread = background_threads().get(threading.get_ident())
    if thread is None:
        return None
    vars(thread)[_HAS_ISSUED] = True
    return _describe(thread)


def note_origin(started: threading.Thread | Future[object]) -> None:
    """The caller starts a thread or submits a task. Inside a library's thread, that thread's origin is the nearest."""
    line = frames.calling_line(users_only=True)
    if line is None:
        line = getattr(background_threads().get(threading.get_ident()), _ORIGIN, None) or frames.calling_line()
    vars(started)[_ORIGIN] = line


def task_begins(future: Future[object]) -> None:
    if thread := background_threads().get(threading.get_ident()):
        vars(thread)[_ORIGIN] = getattr(future, _ORIGIN, None)


def may_issue(stacks: Mapping[int, frames.Stack], *, with_daemons: bool) -> list[Background]:
    """The threads that may yet issue a collective. A library's daemons, as for a progress bar or a queue, do not."""
    found = []
    for ident, thread in background_threads().items():
        stack = stacks.get(ident or 0, [])
        if stack and stack[0][::2] == (concurrent.futures.thread.__file__, "_worker"):  # it has no task
            continue
        if not thread.daemon or (with_daemons and (hasattr(thread, _HAS_ISSUED) or _could_communicate(thread, stack))):
            found.append(_describe(thread))
    return found


def is_joining(stack: frames.Stack) -> bool:
    """Whether this stack waits for another thread to end, or for a task's result."""
    return any(
        (file, name) in ((threading.__file__, "join"), (Future.result.__code__.co_filename, "result"))
        for file, _, name in stack[:3]
    )


def _could_communicate(thread: threading.Thread, stack: frames.Stack) -> bool:
    return isinstance(thread, threading.Timer) or any(
        frames.distance(file) == frames.USER or file.startswith(frames.torch_folder("distributed"))
        for file, _, _ in stack
    )


def _describe(thread: threading.Thread) -> Background:
    return Background(thread.name, getattr(thread, _ORIGIN, None))
