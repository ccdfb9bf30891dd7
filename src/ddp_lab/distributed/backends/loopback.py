"""A rendezvous that only this host can reach.

An env:// rendezvous listens on every interface, whatever MASTER_ADDR says. But it reuses a
multi-tenant store that is already on its port, and that store can be given a bound socket.
"""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from ddp_lab.core.network import LOOPBACK

PORT_VARIABLE = "DDP_LAB_LOOPBACK_PORT"
_stores: list[object] = []  # the server stops when its store is collected


def variables(port: int, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, with what makes its ranks meet on a port that the launcher has reserved."""
    meeting = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), PORT_VARIABLE: str(port)}
    return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environment, **meeting}


def meet_on_loopback(rank: int, timeout: timedelta) -> None:
    """Call before an env:// rendezvous. Does nothing unless that is on the port that the launcher reserved."""
    port = os.environ.get(PORT_VARIABLE)
    if port is None or port != os.environ.get("MASTER_PORT") or _stores:
        return
    if rank == 0:
        import torch.distributed as dist

        listener = socket.create_server((LOOPBACK, int(port)), backlog=socket.SOMAXCONN)
        _stores.append(
            dist.TCPStore(
                LOOPBACK,
                int(port),
                is_master=True,
                timeout=timeout,
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",  # as env:// does; some builds have none
                master_listen_fd=listener.detach(),
            )
        )
        return
    # A client that finds the port closed backs off for half a second, longer than a small job takes.
    deadline = time.monotonic() + min(2.0, timeout.total_seconds())
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((LOOPBACK, int(port)), timeout=1):
            return
        time.sleep(0.002)
