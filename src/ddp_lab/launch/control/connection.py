"""A connection on which both sides have shown that they know the job's key, and its messages."""

import json
import os
import socket
import struct
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

_PATIENCE_S = 5  # for the other side of a handshake
_MOST_BYTES = 2**24


class Connection:
    """Raises EOFError when the other side has hung up, and OSError when the network has given up on it."""

    def __init__(self, connected: socket.socket, key: str, *, answering: bool) -> None:
        self.near, self.far = (
            end[0].removeprefix("::ffff:") for end in (connected.getsockname(), connected.getpeername())
        )
        self._socket, self._sending = connected, threading.Lock()
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._pipe = Pipe(os.dup(connected.fileno()))
        try:
            self._wait_at_most(_PATIENCE_S)
            # A proof holds for one side and one port, or a listener without the key could pass on another's.
            port = (connected.getsockname() if answering else connected.getpeername())[1]
            steps = (deliver_challenge, answer_challenge) if answering else (answer_challenge, deliver_challenge)
            for step, prover in zip(steps, ("caller", "server"), strict=True):
                step(self._pipe, f"{key} {prover} {port}".encode())
            self._wait_at_most(0)
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.close()
            raise ConnectionRefusedError(f"{self.far} belongs to another job") from error

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        with self._sending, suppress(OSError):  # whoever receives learns that the connection is dead
            self._pipe.send_bytes(json.dumps({"kind": kind, **fields}).encode() + b"\n" + payload)

    def receive(self) -> tuple[dict[str, Any], bytes]:
        try:
            head, _, payload = self._pipe.recv_bytes(_MOST_BYTES).partition(b"\n")
        except ConnectionError:
            raise EOFError from None
        return json.loads(head), payload

    def fileno(self) -> int:
        return self._pipe.fileno()

    def hang_up(self) -> None:
        """Wakes the threads that send or receive."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self._pipe.close()
        self._socket.close()

    def _wait_at_most(self, seconds: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def call(address: str, port: int, key: str) -> Connection | None:
    """None unless this job's server answers there."""
    try:
        return Connection(socket.create_connection((address, port), timeout=2), key, answering=False)
    except (OSError, UnicodeError):
        return None


def is_server(address: str, port: int) -> bool:
    """Whether the server of some job answers there."""
    with suppress(OSError, UnicodeError), socket.create_connection((address, port), timeout=2) as connected:
        return b"#CHALLENGE#" in connected.recv(64)
    return False
