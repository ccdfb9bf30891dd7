"""This host's addresses."""

import fcntl
import re
import socket
import struct
from contextlib import suppress

SETTING_PREFIXES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "UCX_", "FI_", "MPI4PY_")  # of communication
HOSTS_OWN_SETTING = re.compile(  # those among them that name a host's own hardware or files
    r"_(HOSTID|HOSTNAME|IFNAME|IFACE|HCA|NETDEVS?|DEVICES?|DEVICE_(NAME|ID)|GID_INDEX|ADDR(ESS|_RANGE)?|AFFINITY)$"
    r"|_(FILE|FILENAME|PATH|DIR|HOME|ROOT)$"
)
LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def interfaces() -> dict[str, str]:
    """The name of the interface with each IPv4 address."""
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                found[socket.inet_ntoa(reply[20:24])] = name
    return found


def own_addresses() -> list[str]:
    """All that another host might reach this one by."""
    return [address for address in interfaces() if not is_loopback(address)] or [LOOPBACK]


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("localhost", "::1")


def is_this_host(name: str) -> bool:
    return is_loopback(name) or name == socket.gethostname()


def resolve(name: str) -> str | None:
    try:
        return socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0]  # type: ignore[return-value]
    except (OSError, UnicodeError):
        return None


def listen(port: int, *, loopback: bool) -> socket.socket:
    if loopback or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK if loopback else "", port), backlog=socket.SOMAXCONN)
    return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)


def reserve_port(*, loopback: bool, port: int = 0) -> socket.socket:
    """A bound socket that never listens: the kernel gives its port to nobody else, yet rank 0 can bind it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK if loopback else "", port))
    return reservation
