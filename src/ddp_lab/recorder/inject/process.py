"""Follows the life of a watched process, from before it imports torch to however it ends."""

from __future__ import annotations

import atexit
import functools
import importlib.abc
import importlib.util
import opcode
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from ddp_lab.recorder.inject import Watch

if TYPE_CHECKING:
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.core.runs.records import World
    from ddp_lab.recorder.core import Recorder

_LINGER_S = 10.0


class Watched:
    """This process. It has a recorder if it was launched as a rank, or once it joins a group as one."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.recorder: Recorder | None = None
        self.before_end: Callable[[], None] = lambda: None
        self.has_joined = False  # it, or a process that it was forked from
        self.status: int | None = None  # that it was last seen to be about to exit with
        self.main_frame: FrameType | None = None
        self._started_at = time.time()
        self._for_life = ExitStack()
        self._own: tuple[int, RankFiles] | None = None  # the pid that has an agent, and its files

    @property
    def is_launched(self) -> bool:
        return self.watch.pid == os.getpid()

    def become_rank(self, rank: int, world: World | None = None) -> Recorder:
        """Under a command, `world` tells this job from the command's other ones."""
        from ddp_lab.core.runs.attempts import claim_rank
        from ddp_lab.core.runs.folder import RunFolder
        from ddp_lab.core.runs.records import Exiting
        from ddp_lab.recorder.core import Recorder

        folder, is_spawned = RunFolder(Path(self.watch.folder)), self.watch.pid not in (None, os.getpid())
        if self.watch.pid is None and world is not None:
            folder = claim_rank(folder, world, rank, self._started_at)
            _start_agent(folder.path, rank)
        folder = self._for_life.enter_context(folder.pinned())
        self.files = folder.rank(rank)
        self._own = None if is_spawned else (os.getpid(), self.files)
        if self._own:
            self.files.reserve(Exiting)
        self.recorder = Recorder(folder.path, rank, launched=not is_spawned)
        return self.recorder

    def forked(self) -> None:
        self.recorder, self.main_frame, self._started_at = None, None, time.time()

    def crashed(self, error: BaseException | None, *, fatal: bool = True) -> None:
        if not isinstance(error, Exception | KeyboardInterrupt):
            return
        if fatal and self.recorder is None and self.watch.pid is None and not self.has_joined:
            self._become_the_rank_that_never_came()
        if self.recorder is not None:
            self.recorder.safely(functools.partial(self.recorder.crashed, fatal=fatal), error)

    def ended(self) -> None:
        if recorder := self.recorder:
            recorder.left()
            recorder.safely(self.before_end)
            recorder.close()
            time.sleep(0.02)  # a gloo thread that still wants the GIL when Python exits aborts the process
            self.recorder = None
        self.exiting(self._final_status())

    def _final_status(self) -> int | None:
        """A script may catch its own sys.exit, and `raise SystemExit(n)` cannot be seen at all."""
        frame, self.main_frame = self.main_frame, None
        if frame is None:
            return self.status or 0
        has_returned = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return 0 if has_returned else self.status

    def exiting(self, status: int | None) -> None:
        """Say how this process ends, since its agent may not be able to see that."""
        own, self._own = self._own, None
        if own is None or own[0] != os.getpid():
            return
        from ddp_lab.core import processes
        from ddp_lab.core.runs.records import Exiting

        own[1].write(Exiting(time.time(), status))
        if status is not None and (agent := self.watch.awaited_agent):
            # A scheduler kills all that is left once the ranks have gone, and with it the supervisor beside them.
            with suppress(BaseException):
                sys.stdout.flush()
            with suppress(BaseException):
                deadline = time.monotonic() + _LINGER_S
                while processes.is_alive(agent) and time.monotonic() < deadline:
                    time.sleep(0.02)

    def _become_the_rank_that_never_came(self) -> None:
        """A process that torchrun started has failed before init_process_group, where the others wait for it."""
        with suppress(Exception):
            from ddp_lab.recorder.inject.world import world_of_torchrun

            if found := world_of_torchrun():
                self.become_rank(*found)


def start() -> None:
    if (watch := Watch.find()) is None:
        return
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
        sys.meta_path.insert(0, _AfterImport("torch", lambda: _torch_imported(watched)))


def _start_agent(folder: Path, rank: int) -> None:
    """Through a shell that ends at once, so that the script has no child that it does not know of."""
    import subprocess

    boot = Path(__file__).parents[2] / "core" / "boot.py"
    agent = [
        sys.executable,
        "-I",
        "-S",
        str(boot),
        "ddp_lab.launch.agent.sidecar",
        str(folder),
        str(rank),
        str(os.getpid()),
    ]
    quiet = subprocess.DEVNULL
    with suppress(OSError):
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *agent], stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )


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
