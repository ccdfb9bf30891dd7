"""launcher=local: forks each job's ranks afresh from a server that has already imported torch."""

import atexit
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from ddp_lab.core import processes
from ddp_lab.core.network import reserve_port
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.core.runs.records import Exit
from ddp_lab.distributed.backends import loopback
from ddp_lab.launch.launchers.base import Launch, Launcher, Ranks, boot_arguments, interpreter
from ddp_lab.launch.signals import WARNINGS

_SIDECAR_S = 0.1  # for a sidecar to write down its rank's end, with what only it knows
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
                [
                    python,
                    *boot_arguments("ddp_lab.launch.launchers.warm_server", theirs.fileno(), "ddp_lab.launch.rank"),
                ],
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
        self._folder, world_size = launch.pinned_folder or launch.folder, launch.job.world_size
        self._running: dict[int, int | None] = dict.fromkeys(range(world_size))  # rank: pid, once forked
        self._error: str | None = None
        self._stopped_at: float | None = None
        self._early_signals: list[int] = []
        self._is_program, self._failures = launch.program is not None, dict[int, int]()
        self._reservation = reserve_port(loopback=True)

        environment = launch.environment()
        self._server = _server_for(interpreter(launch.job), environment)
        environment = loopback.variables(self._reservation.getsockname()[1], environment)
        ranks = [RankInfo(rank, world_size, rank, world_size).variables() for rank in range(world_size)]
        self._server.request(launch, environment, ranks, str(launch.folder.path))

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self._running and self._server.connection.poll(max(0.0, deadline - time.monotonic())):
            try:
                event, rank, value = self._server.connection.recv()
            except (EOFError, OSError):
                if self._is_program and None not in self._running.values():
                    return self._wait_without_server(deadline)
                event, rank, value = "error", None, f"Its server exited with status {self._server.process.wait()}."
            if event == "forked":
                self._running[rank] = value
                for number in self._early_signals:
                    processes.send(value, number)
            elif event == "exited":
                self._exited(rank, value)
            else:
                self._error = f"The local launcher could not start the ranks. {value}"
                self._abandon()
        return not self._running

    def _exited(self, rank: int, code: int) -> None:
        del self._running[rank]
        if code:
            self._failures[rank] = code
        files, deadline = self._folder.rank(rank), time.monotonic() + _SIDECAR_S * self._is_program
        while (known := files.read(Exit)) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        if known is None or (
            self._is_program and (known.code != code or known.is_guess)
        ):  # its agent was killed, or could not see
            files.write(replace(known or Exit(time.time(), code, self._stopped_at), code=code, is_guess=False))

    def _wait_without_server(self, deadline: float) -> bool:
        time.sleep(max(0.0, deadline - time.monotonic()))
        self._running = {rank: pid for rank, pid in self._running.items() if pid and processes.is_alive(pid)}
        return not self._running

    def terminate(self) -> None:
        self._stopped_at = time.time()
        if None in self._running.values():  # the server is still importing
            self._abandon()
        self.send_signal(signal.SIGTERM)
        if self._is_program:
            self.send_signal(signal.SIGCONT)

    def send_signal(self, number: int) -> None:
        """A script has a process group of its own. As under torchrun, what ends it goes to all of that."""
        if None in self._running.values():
            self._early_signals.append(number)
        for pid in filter(None, list(self._running.values())):
            processes.send(-pid if self._is_program and number not in WARNINGS else pid, number)

    def close(self) -> None:
        if self._running:
            self._abandon()
        self._reservation.close()

    def error(self) -> str | None:
        failures = [f"Rank {rank} exited with status {code}." for rank, code in self._failures.items()]
        return self._error or (failures[0] if failures and self._is_program else None)

    def _abandon(self) -> None:
        """End the server, and with it the lab's own ranks. The next job starts another."""
        self._server.close()
        self._running.clear()
