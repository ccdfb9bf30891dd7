"""launcher=local: forks each job's ranks afresh from a server that has already imported torch."""

import atexit
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

from ddp_lab.backends import loopback
from ddp_lab.launchers.base import Launch, Launcher, Ranks, boot_arguments, interpreter
from ddp_lab.launchers.seat import Seat
from ddp_lab.network import reserve_port
from ddp_lab.runs.records import Exit

_MAX_SERVERS = 4  # each holds a few hundred MiB
# Read when they are needed, unlike variables that the loader or an import reads.
_READ_LATE = ("NCCL_", "GLOO_", "OMP_NUM_THREADS", "DDP_LAB_")
# A process that forks must not have threads.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


class Local(Launcher):
    def warm_up(self, launch: Launch) -> None:
        _server_for(interpreter(launch.job), launch.environment()).request(launch, {}, [], "")

    def start(self, launch: Launch) -> Ranks:
        return _LocalRanks(launch)


class _Server:
    """The parent's end of a warm server."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [python, *boot_arguments("ddp_lab.launchers.warm_server", theirs.fileno(), "ddp_lab.rank")],
                env={**environment, **_ONE_THREAD},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the supervisor
            )
        self.connection = Connection(ours.detach())

    def request(self, launch: Launch, environment: dict[str, str], ranks: list[dict[str, str]], folder: str) -> None:
        with suppress(OSError):  # a server that has died is noticed by whoever waits for its ranks
            self.connection.send((launch.job.origin.import_paths, launch.preload, environment, ranks, folder))

    def close(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


_servers: dict[tuple[object, ...], _Server] = {}  # the one used last stands last


def _server_for(python: str, environment: Mapping[str, str]) -> _Server:
    early = {name: value for name, value in environment.items() if not name.startswith(_READ_LATE)}
    key = (python, os.getcwd(), *sorted(early.items()))
    server = _servers.pop(key, None)
    if server is None or server.connection.closed or server.process.poll() is not None:
        server = _Server(python, early)
    _servers[key] = server
    if len(_servers) > _MAX_SERVERS:
        _servers.pop(next(iter(_servers))).close()
    return server


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.popitem()[1].close()


class _LocalRanks(Ranks):
    def __init__(self, launch: Launch) -> None:
        self._folder, world_size = launch.folder, launch.job.world_size
        self._running: dict[int, int | None] = dict.fromkeys(range(world_size))  # rank: pid, once forked
        self._error: str | None = None
        self._stopped_at: float | None = None
        self._reservation = reserve_port(loopback=True)

        environment = launch.environment()
        self._server = _server_for(interpreter(launch.job), environment)
        environment = loopback.variables(self._reservation.getsockname()[1], environment)
        ranks = [Seat("torchrun", rank, world_size, rank, world_size).variables() for rank in range(world_size)]
        self._server.request(launch, environment, ranks, str(launch.folder.path))

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self._running and self._server.connection.poll(max(0.0, deadline - time.monotonic())):
            try:
                event, rank, value = self._server.connection.recv()
            except (EOFError, OSError):
                event, rank, value = (
                    "error",
                    None,
                    f"Its server exited with status {self._server.process.wait()}.",
                )
            if event == "forked":
                self._running[rank] = value
            elif event == "exited":
                del self._running[rank]
                if self._folder.rank(rank).read(Exit) is None:  # the rank's keeper was killed itself
                    with suppress(OSError):
                        self._folder.rank(rank).write(Exit(time.time(), value, self._stopped_at))
            else:
                self._error = f"The local launcher could not start the ranks. {value}"
                self._abandon()
        return not self._running

    def terminate(self) -> None:
        self._stopped_at = time.time()
        if None in self._running.values():  # the server is still importing
            self._abandon()
        for pid in filter(None, self._running.values()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def close(self) -> None:
        if self._running:
            self._abandon()
        self._reservation.close()

    def error(self) -> str | None:
        return self._error

    def _abandon(self) -> None:
        """End the server, and with it the ranks. The next job starts another."""
        self._server.close()
        self._running.clear()
