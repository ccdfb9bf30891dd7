"""Follows the life of a watched process, from before it imports torch to however it ends."""

from __future__ import annotations

import atexit
import functools
import importlib.abc
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from ddp_lab.watch import RUN_VARIABLE

if TYPE_CHECKING:
    from ddp_lab.recorder.core import Recorder


class Watched:
    """This process. It has a recorder if it was launched as a rank, or once it joins a group as one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recorder: Recorder | None = None
        self.before_end: Callable[[], None] = lambda: None

    def become_rank(self, rank: int, *, launched: bool) -> Recorder:
        from ddp_lab.recorder.core import Recorder

        self.recorder = Recorder(self.folder, rank, launched=launched)
        return self.recorder

    def crashed(self, error: BaseException | None, *, fatal: bool = True) -> None:
        if self.recorder is not None and isinstance(error, Exception | KeyboardInterrupt):
            self.recorder.safely(functools.partial(self.recorder.crashed, fatal=fatal), error)

    def ended(self) -> None:
        if recorder := self.recorder:
            recorder.left()
            recorder.safely(self.before_end)
            recorder.close()
            time.sleep(0.02)  # a gloo thread that still wants the GIL when Python exits aborts the process
            self.recorder = None


def start() -> None:
    launched_pid, _, folder = os.environ[RUN_VARIABLE].partition(":")
    watched = Watched(Path(folder))
    if int(launched_pid) == os.getpid():
        watched.become_rank(int(os.environ["RANK"]), launched=True)
    os.register_at_fork(after_in_child=lambda: setattr(watched, "recorder", None))
    atexit.register(watched.ended)
    _see_exceptions(watched)
    if "torch" in sys.modules:  # by the environment's own sitecustomize
        _torch_imported(watched)
    else:
        # Importing torch now would come before the script sets the variables that torch reads.
        sys.meta_path.insert(0, _AfterImport("torch", lambda: _torch_imported(watched)))


def _torch_imported(watched: Watched) -> None:
    try:
        from ddp_lab.watch import script

        script.attach(watched)
        _see_child_processes_end(watched)
    except Exception as error:
        reason = f"this torch cannot be recorded: {type(error).__name__}: {error}"
        if watched.recorder is not None:
            watched.recorder.journal.give_up(reason)


def _see_exceptions(watched: Watched) -> None:
    show, leave = sys.excepthook, sys.exit

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        watched.crashed(error)
        show(kind, error, traceback)

    # Hydra, click and torch.multiprocessing catch an exception, print it, and exit.
    @functools.wraps(leave)
    def exit(status: Any = None, /) -> NoReturn:
        if status:
            watched.crashed(sys.exc_info()[1], fatal=False)
        leave(status)

    def uncaught() -> None:  # for when the script has put an excepthook of its own in the place of ours
        if sys.excepthook is not excepthook:
            watched.crashed(getattr(sys, "last_value", None))

    sys.excepthook, sys.exit = excepthook, exit
    atexit.register(uncaught)


def _see_child_processes_end(watched: Watched) -> None:
    """A multiprocessing child calls neither the excepthook nor, when forked, what atexit holds."""
    from multiprocessing.process import BaseProcess

    run = BaseProcess.run

    @functools.wraps(run)
    def run_and_note(process: BaseProcess) -> None:
        try:
            run(process)
        except BaseException as error:
            watched.crashed(error.__context__ if isinstance(error, SystemExit) and error.code else error)
            raise
        finally:
            watched.ended()

    BaseProcess.run = run_and_note  # type: ignore[method-assign, assignment]


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `action` right after the module `name` was first imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
