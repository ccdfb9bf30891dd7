"""Which rank of which job a process is, from what it gives init_process_group and from its variables."""

import hashlib
import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

from ddp_lab.core.runs.records import World

_START_DIRECTORY = os.getcwd()


def find_world(arguments: Mapping[str, Any]) -> tuple[int, World] | None:
    """Where init_process_group will find the rank and the world size: its arguments, its URL, or the variables."""
    query = parse_qs(urlparse(arguments.get("init_method") or "").query)

    def find(name: str) -> int:
        given = arguments.get(name, -1)
        return int(given if given not in (None, -1) else query.get(name, [os.environ.get(name.upper(), "")])[0])

    try:
        return find("rank"), describe_world(find("world_size"), address_in(arguments))
    except (TypeError, ValueError):
        return None


def world_of_torchrun() -> tuple[int, World] | None:
    """Of a process that torchrun or its like has started as a rank, and not of that one's children."""
    parents = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    is_inherited = b"LOCAL_RANK=" + os.environb.get(b"LOCAL_RANK", b"") in parents
    return find_world({}) if "LOCAL_RANK" in os.environ and not is_inherited else None


def address_in(arguments: Mapping[str, Any]) -> str:
    """Where the ranks meet."""
    method, store = arguments.get("init_method") or "env://", arguments.get("store")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store  # type: ignore[union-attr]
    if hasattr(store, "port"):
        return f"{store.host}:{store.port}"  # type: ignore[union-attr]
    if store is not None:
        return str(getattr(store, "path", type(store).__name__))
    if method.startswith("env://"):
        return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    return method.partition("?")[0].removeprefix("tcp://")


def describe_world(size: int, address: str) -> World:
    # Loopback is another place on each host, and ranks of one host may call it by different names.
    address = re.sub(r"^(localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1\]?)(?=:\d+$)", socket.gethostname(), address)
    words = [_START_DIRECTORY, *(word for word in sys.argv if not re.match(r"--local[_-]rank=", word))]
    return World(size, address, hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16])
