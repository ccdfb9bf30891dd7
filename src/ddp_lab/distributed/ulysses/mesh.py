"""A Unix socket between every two ranks of one host.

Sockets rather than flags in shared memory: the kernel closes a dead rank's end, so its peers learn of it at
once; a system call orders memory on every processor; and a socket can carry a file descriptor.
"""

import os
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from ddp_lab.core.phrases import ranks_phrase

T = TypeVar("T")
MAX_MESSAGE_BYTES = 1024
_SPIN_S = 200e-6  # waking from sleep takes longer than a whole vote, so look for this long first
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class PeerLost(RuntimeError):
    """A rank died, left or did not answer in time."""


class Mesh:
    """Made in three local steps, with a vote after each: construct, `dial`, `answer`."""

    def __init__(self, rank: int, size: int, timeout_s: float) -> None:
        self._rank, self._size, self._timeout_s = rank, size, timeout_s
        self._links: dict[int, socket.socket] = {}
        self.address = f"\0ddp_lab-{secrets.token_hex(16)}"  # abstract, so there is no file to leave behind
        self._listener = _new_socket()
        self._listener.bind(self.address)
        self._listener.listen(size)
        _meshes.add(self)

    def dial(self, addresses: Sequence[str]) -> None:
        """Connect to every lower rank. Its backlog takes the call, so nobody is waited for."""
        for peer in range(self._rank):
            self._links[peer] = link = _new_socket()
            link.connect(addresses[peer])
            link.send(str(self._rank).encode())

    def answer(self) -> None:
        """Accept every higher rank. All have dialled by now, so nobody is waited for here either."""
        with self._listener:
            while len(self._links) < self._size - 1:
                link, _ = self._listener.accept()
                link.setblocking(False)
                credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():  # any user can dial an abstract address
                    link.close()
                    continue
                self._links[int(link.recv(MAX_MESSAGE_BYTES))] = link

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in the order of the ranks."""
        heard = self._round(lambda link: link.send(message, socket.MSG_NOSIGNAL), _receive_bytes)
        return [heard.get(rank, message) for rank in range(self._size)]

    def swap_files(self, descriptor: int) -> dict[int, int | None]:
        """Each peer's file, for the caller to close. None where a limit on open files kept it from arriving."""
        with ExitStack() as undo:

            def receive(link: socket.socket) -> int | None:
                if (received := _receive_file(link)) is not None:
                    undo.callback(os.close, received)  # if the round fails, it would pin the peer's memory
                return received

            descriptors = self._round(lambda link: _send_file(link, descriptor), receive)
            undo.pop_all()
        return descriptors

    def close(self) -> None:
        for link in (self._listener, *self._links.values()):
            link.close()

    def _round(self, send: Callable[[socket.socket], int], receive: Callable[[socket.socket], T]) -> dict[int, T]:
        try:
            for link in self._links.values():
                with suppress(ConnectionError):  # the living must hear this rank, or they would blame it too
                    send(link)
            return self._collect(receive)
        except BaseException:
            self.close()  # half a round cannot be taken up again, and closing tells the peers so
            raise

    def _collect(self, receive: Callable[[socket.socket], T]) -> dict[int, T]:
        heard: dict[int, T] = {}
        started = time.monotonic()
        while True:
            for peer, link in self._links.items():
                try:
                    if peer not in heard:
                        heard[peer] = _past_a_reset(receive, link)
                except BlockingIOError:
                    continue
                except (ConnectionError, EOFError):
                    raise PeerLost(f"Connection closed by peer: rank {peer} of the group died or left.") from None
            if len(heard) == len(self._links):
                return heard
            waited_s = time.monotonic() - started
            if waited_s < _SPIN_S:
                os.sched_yield()  # the awaited rank may need this core
                continue
            silent = [peer for peer in self._links if peer not in heard]
            if waited_s >= self._timeout_s:
                raise PeerLost(f"Timed out waiting {self._timeout_s:g} s for {ranks_phrase(silent)} of the group.")
            self._sleep(silent, self._timeout_s - waited_s)

    def _sleep(self, peers: Sequence[int], at_most_s: float) -> None:
        poller = select.poll()
        for peer in peers:
            poller.register(self._links[peer], select.POLLIN)
        poller.poll(min(at_most_s, 3600) * 1e3)  # its milliseconds are a C int


def _new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.setblocking(False)
    return link


def _send_file(link: socket.socket, descriptor: int) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
    try:
        return link.sendmsg([b"file"], rights, socket.MSG_NOSIGNAL)
    except OSError:  # too many are in flight. The peer must still hear something, and will object
        return link.send(b"none", socket.MSG_NOSIGNAL)


def _past_a_reset(receive: Callable[[socket.socket], T], link: socket.socket) -> T:
    """A reset is reported once, ahead of what the peer sent first. One that sent its part is not to blame."""
    try:
        return receive(link)
    except ConnectionResetError:
        return receive(link)


def _receive_bytes(link: socket.socket) -> bytes:
    if message := link.recv(MAX_MESSAGE_BYTES):
        return message
    raise EOFError


def _receive_file(link: socket.socket) -> int | None:
    message, descriptors, _, _ = socket.recv_fds(link, MAX_MESSAGE_BYTES, 1)
    if not message:
        raise EOFError
    return descriptors[0] if descriptors else None


def _close_inherited() -> None:
    """A data-loader worker that kept its rank's sockets open would hide that rank's death."""
    for mesh in _meshes:
        mesh.close()


_meshes: weakref.WeakSet[Mesh] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
