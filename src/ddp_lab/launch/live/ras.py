"""Asks NCCL's RAS service how many collectives each rank has launched. Any rank's answers for all hosts."""

import ipaddress
import json
import os
import socket
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddp_lab.analysis.sources.snapshot import Member

_DEFAULT_PORT = 28028
_LISTENING = "0A"
_REQUEST = b"TIMEOUT 1\nSET FORMAT json\nSTATUS\n"  # that second is for a rank that does not answer
_PATIENCE_S, _MOST_BYTES = 3.0, 256 * 2**20


class RasError(Exception):
    """With a note for the user."""


def ask_ras(pids: Iterable[int], setting: str | None) -> list[list[Member]]:
    """The communicators, or none if the ranks `pids` run no such service. `setting` is their NCCL_RAS_ADDR."""
    named = (setting or "").rpartition(":")[2]
    address = _own_listener(pids, int(named) if named.isdecimal() else _DEFAULT_PORT)
    if address is None:
        return []
    try:
        answer = _exchange(address)
    except OSError as error:
        raise RasError(f"NCCL's RAS service did not answer: {error.strerror or error}.") from error
    try:
        communicators = json.loads(answer[answer.index(b"{") :])["communicators"]
        return [
            _members(each) for each in sorted(communicators, key=lambda each: (each["hash"], each["secondary_hash"]))
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RasError("NCCL's RAS service did not answer in JSON, which it does from NCCL 2.28.") from error


def _own_listener(pids: Iterable[int], port: int) -> tuple[str, int] | None:
    """All jobs on a host share that port by default, and the kernel then picks which one answers."""
    own = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            own.add(os.readlink(link))
    listeners = {f"socket:[{inode}]": host for host, number, inode in _listeners() if number == port}
    if own.isdisjoint(listeners):
        return None
    if not own.issuperset(listeners):
        raise RasError(
            f"NCCL's RAS service was not asked, since another job listens on its port {port} too. "
            "Give each job its own with NCCL_RAS_ADDR=localhost:PORT."
        )
    return min(listeners.values()), port


def _listeners() -> Iterable[tuple[str, int, str]]:
    """The address, port and inode of each that this process could reach."""
    for table, loopback in (("tcp", "127.0.0.1"), ("tcp6", "::1")):
        with suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/self/net", table).read_text().splitlines()[1:]):
                if row[3] == _LISTENING:
                    words, _, port = row[1].partition(":")  # of 32 bits each, in the host's byte order
                    packed = b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                    host = ipaddress.ip_address(packed)
                    yield loopback if host.is_unspecified else str(host), int(port, 16), row[9]


def _exchange(address: tuple[str, int]) -> bytearray:
    answer, deadline = bytearray(), time.monotonic() + _PATIENCE_S
    with socket.create_connection(address, timeout=_PATIENCE_S) as connection:
        connection.sendall(_REQUEST)
        while block := connection.recv(2**20):
            answer += block
            if len(answer) > _MOST_BYTES or time.monotonic() >= deadline:
                raise TimeoutError("its answer does not end")
            connection.settimeout(max(0.01, deadline - time.monotonic()))
    return answer


def _members(communicator: dict[str, Any]) -> list[Member]:
    members = {}
    for rank in communicator["ranks"] + communicator.get("missing_ranks", []):
        counts = rank.get("collective_counts")
        launched = None if counts is None else {op: int(count) for op, count in counts.items() if count}
        members[int(rank["rank"])] = Member(str(rank["host"]), int(rank["pid"]), launched)
    return [members.get(rank, Member("", 0, None)) for rank in range(max(members, default=-1) + 1)]
