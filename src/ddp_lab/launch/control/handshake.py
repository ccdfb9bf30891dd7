"""A client's first messages: it finds the control server, and is told the job or that the job is over."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ddp_lab.launch.control import KEY_VARIABLE, SERVER_VARIABLE
from ddp_lab.launch.control.connection import Connection, call


class Dismissed(Exception):
    """The job ended before this client had a part in it."""

    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(frozen=True)
class Hello:
    rank: int
    port: int | None  # reserved for the rendezvous, where this is rank 0
    ranks: int = 1  # how many it speaks for
    is_node: bool = False


def greet(endpoints: Iterable[tuple[str, int]], key: str, hello: Hello) -> tuple[Connection, str] | None:
    """The connection to the first server that admits this client, and the address that reached it."""
    for address, port in endpoints:
        if connection := call(address, port, key):
            connection.send("hello", **vars(hello))
            with suppress(EOFError, OSError):
                connection.receive()
                return connection, address
            connection.close()
    return None


def greet_supervisor(hello: Hello) -> tuple[Connection, str]:
    """Greet the server that the launching ddp_lab named in the environment."""
    port, *addresses = os.environ[SERVER_VARIABLE].split()
    if found := greet([(address, int(port)) for address in addresses * 2], os.environ[KEY_VARIABLE], hello):
        return found
    raise SystemExit(
        f"ddp_lab: rank {hello.rank} cannot reach its supervisor on port {port} of {' or '.join(addresses)}. "
        "Open the way there, or start the ranks yourself, as in `mpirun python -m ddp_lab`."
    )


def await_welcome(connection: Connection) -> dict[str, Any]:
    """Raises Dismissed."""
    try:
        while (message := connection.receive()[0])["kind"] != "welcome":
            if message["status"] is not None:
                raise Dismissed(message["status"])
    except (EOFError, OSError):
        raise Dismissed(1) from None
    return message
