"""Hooks into a watched process, from before it imports torch to however it ends."""

import atexit
import functools
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from ddp_lab.recorder.imports import after_import
from ddp_lab.recorder.inject import SANDBOX_VARIABLE, Watch
from ddp_lab.recorder.inject.watched import Watched


def start() -> None:
    if (watch := Watch.find()) is None:
        return
    if os.environ.get(SANDBOX_VARIABLE):
        _enter_sandbox(watch)
    watched = Watched(watch)
    if watch.pid is not None:
        from ddp_lab.recorder.inject import spawning

        spawning.track_given_variables()
        if watched.is_launched:
            watched.become_rank(watch.rank)
            spawning.leave_when_told(watch, lambda: watched.has_joined)
    os.register_at_fork(after_in_child=watched.forked)
    atexit.register(watched.ended)
    _see_exits(watched)
    if "torch" in sys.modules:  # by the environment's own sitecustomize
        _torch_imported(watched)
    else:
        # Importing torch now would come before the script sets the variables that torch reads.
        after_import("torch", lambda: _torch_imported(watched))


def _enter_sandbox(watch: Watch) -> None:
    """Without it the script must not run at all."""
    try:
        from ddp_lab.recorder import sandbox

        sandbox.enter(Path(watch.folder))
    except Exception as error:
        print(f"ddp_lab: the script is not run, since your files cannot be protected: {error!r}", file=sys.stderr)
        os._exit(2)


def _torch_imported(watched: Watched) -> None:
    try:
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        if outermost.f_globals.get("__name__") in ("__main__", "runpy"):
            watched.main_frame = outermost
        from ddp_lab.recorder.inject import script

        script.attach(watched)
        _see_child_processes_end(watched)
    except Exception as error:
        reason = f"this torch cannot be recorded: {type(error).__name__}: {error}"
        if watched.recorder is not None:
            watched.recorder.journal.give_up(reason)


def _see_exits(watched: Watched) -> None:
    show, leave, leave_at_once = sys.excepthook, sys.exit, os._exit

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        watched.status = 1
        with suppress(Exception):
            watched.crashed(error)
        show(kind, error, trace)

    # Hydra, click and torch.multiprocessing catch an exception, print it, and exit.
    @functools.wraps(leave)
    def exit(status: Any = None, /) -> NoReturn:
        watched.status = _exit_status(status)
        if status:
            watched.crashed(sys.exc_info()[1], fatal=False)
        leave(status)

    @functools.wraps(leave_at_once)
    def exit_at_once(status: int) -> NoReturn:
        with suppress(BaseException):
            watched.exiting(_exit_status(status))
        leave_at_once(status)

    def uncaught() -> None:  # for when the script has put an excepthook of its own in the place of ours
        if sys.excepthook is not excepthook and (error := getattr(sys, "last_value", None)):
            watched.status = 1
            watched.crashed(error)

    sys.excepthook, sys.exit, os._exit = excepthook, exit, exit_at_once
    atexit.register(uncaught)


def _exit_status(given: object) -> int:
    return given % 256 if isinstance(given, int) else int(given is not None)


def _see_child_processes_end(watched: Watched) -> None:
    """A multiprocessing child calls neither the excepthook nor, when forked, what atexit holds."""
    from multiprocessing.process import BaseProcess

    run = BaseProcess.run

    @functools.wraps(run)
    def run_and_note(process: BaseProcess) -> None:
        watched.main_frame = None
        try:
            run(process)
        except BaseException as error:
            watched.status = _exit_status(error.code) if isinstance(error, SystemExit) else 1
            if watched.recorder is not None:
                watched.crashed(error.__context__ if isinstance(error, SystemExit) and error.code else error)
            raise
        finally:
            watched.ended()

    BaseProcess.run = run_and_note  # type: ignore[method-assign, assignment]
