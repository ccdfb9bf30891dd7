"""Two hosts on this machine: network namespaces with names of their own, and a link that can be slowed or cut."""

import contextlib
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "link0"


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, str]

    def on(self, index, own_disk=()):
        """What to put before a command to run it there. With own_disk=(path, disk), it sees `disk` at `path`."""
        script = ('mount --bind "$2" "$1" && shift 2 && ' if own_disk else "") + 'hostname "$0" && exec "$@"'
        name = self.names[index]
        return ["ip", "netns", "exec", name, "unshare", "-um", "sh", "-c", script, name, *map(str, own_disk)]

    def limit(self, megabits_per_s):
        burst = max(32_000, megabits_per_s * 500)  # bytes: four milliseconds
        for name in self.names:
            shape = f"rate {megabits_per_s}mbit burst {burst} latency 100ms"
            _run(f"tc -n {name} qdisc replace dev {INTERFACE} root tbf {shape}")

    def cut(self):
        """As a dead switch would: nothing arrives, and neither end is told."""
        for name, address in zip(self.names, reversed(ADDRESSES), strict=True):
            _run(f"ip -n {name} neighbour replace {address} lladdr 02:00:00:00:00:99 dev {INTERFACE} nud permanent")


def why_unavailable():
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc", "unshare"))):
        return "two hosts in network namespaces need root and iproute2"
    return None


@contextlib.contextmanager
def two_hosts():
    stem = uuid.uuid4().hex[:6]
    first, second = names = f"lab{stem}a", f"lab{stem}b"
    try:
        for name in names:
            _run(f"ip netns add {name}")
        _run(f"ip link add {INTERFACE} netns {first} type veth peer name {INTERFACE} netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        yield Hosts(names)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def _run(command):
    subprocess.run(command.split(), check=True, timeout=30)
