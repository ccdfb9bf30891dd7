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
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait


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
            children: dict[int, tuple[int, int]] = {}
            for rank, variables in enumerate(ranks):
                pid, alive = _fork(entry, folder, environment | variables, [connection.fileno(), *children])
                children[alive] = rank, pid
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


def _fork(
    entry: Callable[[str], None], folder: str, environment: dict[str, str], inherited: list[int]
) -> tuple[int, int]:
    """Returns the child's pid, and a descriptor that becomes readable when the child ends."""
    alive, held = os.pipe()
    pid = os.fork()
    if pid:
        os.close(held)
        return pid, alive
    try:
        for descriptor in (*inherited, alive):
            os.close(descriptor)
        os.register_at_fork(after_in_child=_closer(held))
        os.environ.clear()
        os.environ.update(environment)
        entry(folder)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _closer(descriptor: int) -> Callable[[], None]:
    """Closes `descriptor` on the first call only: later the number may belong to another file."""
    open_descriptors = [descriptor]
    return lambda: os.close(open_descriptors.pop()) if open_descriptors else None


def _reap(connection: Connection, children: dict[int, tuple[int, int]]) -> None:
    while children:
        for ready in wait([connection, *children]):
            if not isinstance(ready, int):
                raise EOFError  # the parent sends nothing during a job
            os.close(ready)
            rank, pid = children.pop(ready)
            connection.send(("exited", rank, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
