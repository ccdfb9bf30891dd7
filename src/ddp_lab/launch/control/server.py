"""The supervisor's control server: a thread for each client, and what the clients have said."""

import resource
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ddp_lab.core import network
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.mirror import Piece, apply_piece
from ddp_lab.launch.control.connection import Connection


@dataclass
class Client:
    """A rank's agent, or the process that starts the ranks of a node."""

    connection: Connection
    ranks: range
    is_node: bool
    heard_at: float = field(default_factory=time.monotonic)
    shares_folder: bool | None = None  # None until it is ready to start its rank
    has_exited: bool = False
    has_hung_up: bool = False
    code: int = 0  # that its rank exited with


class ControlServer:
    def __init__(self, listener: socket.socket, key: str, world_size: int) -> None:
        self._listener, self._key, self.world_size = listener, key, world_size
        self._changed = threading.Condition()
        self._clients: dict[tuple[bool, int], Client] = {}
        self._masters: dict[bool, tuple[str | None, int | None]] = {}  # where the first node and rank 0 listen
        self._offer: tuple[RunFolder, Mapping[str, Any]] | None = None
        self._stopping = self._stops_at_release = False
        self._signals: list[int] = []
        self._status: int | None = None
        self.was_signalled = False
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, max(soft, 4 * world_size + 256)), hard))
        threading.Thread(target=self._accept, name="ddp_lab control server", daemon=True).start()

    @property
    def port(self) -> int:
        return self._listener.getsockname()[1]

    @property
    def clients(self) -> list[Client]:
        with self._changed:
            return list(self._clients.values())

    @property
    def agents(self) -> list[Client]:
        return [client for client in self.clients if not client.is_node]

    def offer(self, folder: RunFolder, welcome: Mapping[str, Any]) -> None:
        with self._changed:
            self._offer = folder, welcome
            self._changed.notify_all()

    def wait(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout_s)

    def stop(self, *, at_release: bool = False) -> None:
        self._stopping, self._stops_at_release = not at_release, True
        self._announce()

    def pass_on(self, number: int) -> None:
        """Have each sidecar send its script this signal."""
        self._signals.append(number)
        threading.Thread(target=self._announce, daemon=True).start()  # a signal's handler must not take a lock

    def release(self, status: int) -> None:
        """Let the agents exit with `status`. They stay until then, or their launcher would end the job too soon."""
        self._stopping, self._status = self._stops_at_release, status
        self._announce()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for client in self.clients:
            client.connection.hang_up()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for client in self.clients:
            self._tell(client)

    def _tell(self, client: Client) -> None:
        client.connection.send("state", stop=self._stopping, status=self._status, signals=self._signals)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connected: socket.socket) -> None:
        with connected, suppress(EOFError, OSError, ValueError, LookupError, TypeError):
            connection = Connection(connected, self._key, answering=True)
            client = None
            try:
                if client := self._admit(connection, connection.receive()[0]):
                    self._welcome(client)
                    while True:
                        self._hear(client, *connection.receive())
            finally:
                connection.close()
                with self._changed:
                    if client:
                        client.has_hung_up = True
                    self._changed.notify_all()

    def _admit(self, connection: Connection, hello: Mapping[str, Any]) -> Client | None:
        client = Client(connection, range(hello["rank"], hello["rank"] + hello["ranks"]), hello["is_node"])
        with self._changed:
            if (client.is_node, hello["rank"]) in self._clients or not 0 <= hello["rank"] < self.world_size:
                return None
            self._clients[client.is_node, hello["rank"]] = client
            if hello["rank"] == 0:
                is_here = connection.far == connection.near or network.is_loopback(connection.far)
                self._masters[client.is_node] = None if is_here else connection.far, hello["port"]
            self._changed.notify_all()
        connection.send("admitted")
        return client

    def _welcome(self, client: Client) -> None:
        def is_too_late() -> bool:
            return self._stopping or self._status is not None

        self.wait(lambda: is_too_late() or (self._offer is not None and client.is_node in self._masters), None)
        if is_too_late() or self._offer is None:
            self._tell(client)
        else:
            address, port = self._masters[client.is_node]
            client.connection.send("welcome", master_address=address, master_port=port, **self._offer[1])

    def _hear(self, client: Client, message: dict[str, Any], payload: bytes) -> None:
        client.heard_at, kind = time.monotonic(), message.pop("kind")
        if kind == "ping":
            self._tell(client)
        elif kind == "file" and self._offer is not None:
            with suppress(OSError):  # a full disk here; the rank's own node still has the file
                apply_piece(self._offer[0].rank(client.ranks[0]), Piece(**message, data=payload))
        else:
            with self._changed:
                client.shares_folder = message.get("shares_folder", client.shares_folder)
                client.code = message.get("code", client.code)
                client.has_exited |= kind == "exited"
                self.was_signalled |= kind == "signalled"
                self._changed.notify_all()
