"""A script that was launched as a rank, and turns out to start ranks of its own.

The lab cannot know that beforehand, so it has launched several copies, each with a rank's variables. Only the first
copy goes on, and its ranks lose those variables again.
"""

import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ddp_lab.core import processes
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.journal import list_journals
from ddp_lab.recorder.inject import RUN_VARIABLE, Watch

_POLL_S, _PATIENCE_S = 0.2, 10.0


def track_given_variables() -> None:
    """A variable that the script sets is its own from then on, and `setdefault` is remembered for its ranks."""
    defaults: dict[str, str] = {}

    class Environ(type(os.environ)):  # type: ignore[misc]
        wanted = defaults

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            if name != RUN_VARIABLE and (watch := Watch.find()) and name in watch.given:
                Watch.amend(given=[other for other in watch.given if other != name])

        def setdefault(self, name: str, value: str) -> str:
            defaults.setdefault(name, value)
            return super().setdefault(name, value)

    os.environ.__class__ = Environ


def take_back_given_variables(but: Collection[str] = ()) -> None:
    watch, wanted = Watch.find(), getattr(os.environ, "wanted", {})
    for name in watch.given if watch else ():
        if name in wanted:
            os.environ[name] = wanted[name]
        elif name not in but:
            os.environ.pop(name, None)


def see_torch_spawn(is_in_a_group: Callable[[], bool]) -> None:
    """Ranks from torch.multiprocessing.spawn start without the variables. Other multiprocessing children lose them
    when they join a group.
    """
    module = sys.modules["torch.multiprocessing.spawn"]
    original = module.start_processes

    @functools.wraps(original)
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        watch = Watch.find()
        if watch is None or is_in_a_group():
            return original(*args, **kwargs)
        before = {name: os.environ[name] for name in (*watch.given, RUN_VARIABLE) if name in os.environ}
        take_back_given_variables()
        try:
            return original(*args, **kwargs)
        finally:
            os.environ.update(before)  # they may have been helpers, and this process a rank after all

    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        sys.modules[name].start_processes = start_processes  # type: ignore[attr-defined]


def is_surplus(watch: Watch, rank: int, address: str) -> bool:
    """Whether this process is a rank of a further copy, which would train beside the first copy's ranks."""
    if not watch.placed_by_lab or watch.pid in (None, os.getpid()) or watch.rank == 0:
        return False
    is_multiprocessing = sys.modules["multiprocessing"].parent_process() is not None
    if not is_multiprocessing and (rank, os.environ.get("MASTER_PORT")) == (watch.rank, watch.port):
        return False  # a subprocess that takes the launched rank's place
    return watch.local_rank > 0 or address.startswith(f"{socket.gethostname()}:")  # else each host has a copy


def dismiss(watch: Watch) -> bool:
    """Have the launched process above this one leave. It stays if it has become a rank itself."""
    try:
        _mark(watch).touch()
    except OSError:  # it cannot be asked
        processes.kill_launchers(watch.pid or os.getppid(), [os.getpid()])
    deadline = time.monotonic() + _PATIENCE_S
    while not has_left(watch) and time.monotonic() < deadline:
        time.sleep(0.02)
    return has_left(watch)


def is_helper() -> bool:
    """Whether a rank has started this process, as dcp.async_save does one that forms a group of its own."""
    watch = Watch.find()
    return watch is not None and watch.member not in (None, os.getpid()) and processes.is_alive(watch.member or 0)


def has_left(watch: Watch) -> bool:
    return watch.pid is None or not processes.is_alive(watch.pid)


def leave_when_told(watch: Watch, is_in_a_group: Callable[[], bool]) -> None:
    """In a launched process: exit, without another line of the script, once its ranks dismiss it."""

    def wait() -> None:
        while not is_in_a_group():
            time.sleep(_POLL_S)
            if os.path.exists(_mark(watch)):
                ranks = {files.pid for files in list_journals(Path(watch.folder))} - {os.getpid()}
                processes.kill_launchers(os.getpid(), ranks)
                os._exit(0)

    threading.Thread(target=wait, name="ddp_lab spawning", daemon=True).start()


def _mark(watch: Watch) -> Path:
    return RunFolder(Path(watch.folder)).rank(watch.rank).path(f"dismissed{watch.pid}", "txt")
