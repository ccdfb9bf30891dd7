"""The process that launcher=local forks ranks from. It imports what they need, and never touches CUDA.

It takes (import paths, modules to import, variables, each rank's own variables, run folder), and answers with
("forked", rank, pid) and ("exited", rank, status) for each rank, or with ("error", None, text).
"""

import gc
import importlib
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from ddp_lab.launch.launchers.base import PROGRAM_VARIABLE


def main(descriptor: str, entry_module: str) -> None:
    connection = Connection(int(descriptor))
    entry = importlib.import_module(entry_module).main
    with suppress(EOFError, OSError):  # the parent is gone
        while True:
            paths, modules, environment, ranks, folder = connection.recv()
            try:
                _preload(modules, paths)
            except Exception as error:
                if ranks:
                    connection.send(("error", None, f"{sys.executable}: {type(error).__name__}: {error}"))
                continue
            children = {}
            for rank, variables in enumerate(ranks):
                pid = _fork(entry, folder, environment | variables, connection)
                children[pid] = rank
                connection.send(("forked", rank, pid))
            _reap(connection, children)
    os.killpg(0, signal.SIGKILL)


def _preload(modules: Iterable[str], paths: Iterable[str]) -> None:
    own_paths = sys.path[:]
    sys.path.extend(paths)
    gc.disable()  # imports make next to no garbage, so collecting would only slow them
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # a rank's collections would else copy every page that holds an object
        gc.enable()
        sys.path[:] = own_paths
    # These are the server's. Each rank would run them as it exits, and undo torch's operators one by one.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _fork(entry: Callable[[str], None], folder: str, environment: dict[str, str], connection: Connection) -> int:
    if pid := os.fork():
        return pid
    try:
        if PROGRAM_VARIABLE in environment:  # a script must outlive this server
            os.setsid()
        connection.close()
        os.environ.clear()
        os.environ.update(environment)
        entry(folder)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap(connection: Connection, children: dict[int, int]) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in children:
            connection.send(("exited", children.pop(pid), os.waitstatus_to_exitcode(status)))
        elif pid == 0:
            if connection in wait([connection, woken]):
                raise EOFError  # the parent sends nothing during a job
            os.read(woken, 256)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.close(woken)
    os.close(wake)
