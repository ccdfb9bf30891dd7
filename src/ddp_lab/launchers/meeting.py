"""How ranks that the user's own launcher started find the hub beside rank 0, with nothing but their variables."""

import hashlib
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ddp_lab import network
from ddp_lab.errors import Unsupported
from ddp_lab.launchers.seat import Seat
from ddp_lab.link import KEY_VARIABLE

_PORTS, _TRIES = range(20000, 29000), 4  # below those that the kernel hands out, and below torch's 29500


class Meeting:
    """The port follows from the launcher's name for the job. If no variable names rank 0's host, it leaves a note."""

    def __init__(self, seat: Seat, environ: Mapping[str, str], note_folder: Path) -> None:
        identity = seat.identity(environ)
        if identity.split() == [str(seat.world_size)]:  # MPICH's variables give a job no name
            identity += _hydra_control_port() or " ".join([str(os.getuid()), *sys.argv[1:]])
        self.key = hashlib.sha256(os.fsencode(environ.get(KEY_VARIABLE, "") + identity)).hexdigest()
        digest = hashlib.sha256(self.key.encode()).hexdigest()
        self.ports = [_PORTS[int(digest[4 * n : 4 * n + 4], 16) % len(_PORTS)] for n in range(_TRIES)]
        self.address = _first_host(seat, environ)
        self._note = note_folder / f".ddp_lab-{digest[-16:]}"

    def listen(self) -> socket.socket:
        for port in self.ports:
            with suppress(OSError):
                listener = network.listen(port, loopback=network.is_loopback(self.address or ""))
                if self.address is None:
                    with suppress(OSError):
                        self._note.write_text(" ".join(network.own_addresses()) + "\n")
                return listener
        raise Unsupported(f"Ports {self.ports} are all taken on {socket.gethostname()}. Start the job again.")

    def endpoints(self) -> Iterator[tuple[str, int]]:
        addresses = [self.address] if self.address else []
        if not addresses:
            with suppress(OSError):
                os.listdir(self._note.parent)  # makes NFS forget that the note was missing
                addresses = self._note.read_text().split()
        return ((address, port) for port in self.ports for address in addresses)

    def clear(self) -> None:
        with suppress(OSError):
            self._note.unlink()

    def advice(self) -> str:
        if self.address is None:
            return (
                f"mpirun does not say where rank 0 runs, and it left no note in {self._note.parent}. "
                "Start in a folder that all nodes share, or pass its host as MASTER_ADDR."
            )
        return f"Check that it was started, and that this node can reach port {self.ports[0]} of {self.address}."


def _hydra_control_port() -> str | None:
    """Where MPICH's mpirun listens, from the command line of its proxy above this process."""
    pid = os.getppid()
    with suppress(OSError):
        while pid > 1:
            if found := re.search(
                rb"\0--(?:control|upstream)-port\0([^\0]+)", Path(f"/proc/{pid}/cmdline").read_bytes()
            ):
                return os.fsdecode(found[1])
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return None


def _first_host(seat: Seat, environ: Mapping[str, str]) -> str | None:
    if seat.local_world_size == seat.world_size:
        return network.LOOPBACK
    if environ.get("MASTER_ADDR"):
        return environ["MASTER_ADDR"]
    if seat.starter != "srun":
        return None
    name = first_of_nodelist(environ.get("SLURM_STEP_NODELIST") or environ["SLURM_JOB_NODELIST"])
    if network.resolve(name) is None:  # a node's name in Slurm need not be a host's
        with suppress(OSError):
            node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True).stdout
            return next(iter(re.findall(r"NodeAddr=(\S+)", node)), name)
    return name


def first_of_nodelist(nodelist: str) -> str:
    """gpu07 from gpu[07-09,12],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
