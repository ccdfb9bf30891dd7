"""How ranks that the user's own launcher started find the control server beside rank 0, and learn the job's key.

The server's port follows from the launcher's name for the job, which anybody can guess. The key never does. It follows
from a secret that all ranks were given, or else rank 0 draws it, and passes it on in a note and through torch's store.
"""

import hashlib
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ddp_lab.core import network
from ddp_lab.core.errors import Unsupported
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.launch.control import KEY_VARIABLE
from ddp_lab.launch.control.connection import Connection, is_server
from ddp_lab.launch.control.handshake import Hello, greet
from ddp_lab.launch.launchers.key_exchange import Note, Notes, StoreClient

_PORTS, _TRIES = range(20000, 29000), 4  # below those that the kernel hands out, and below torch's 29500
# Random for each job: the first is from Open MPI 4's mpirun, the second from srun --mpi=cray_shasta.
_LAUNCHER_SECRETS = {"mpirun": "OMPI_MCA_orte_precondition_transports", "srun": "PMI_SHARED_SECRET"}
_NOTE_FIRST_S = 2.0  # before a rank pays for the import of torch that the store needs
_NOTE_LAG_S = 10.0  # for a network file system to show a note
_GIVE_A_KEY = f"give all ranks the same random {KEY_VARIABLE}, as from `openssl rand -hex 16`"


class Meeting:
    """Rank 0 calls `listen`, and its server's process `publish` and `clear`. Every rank calls `greet`, then `close`."""

    def __init__(self, info: RankInfo, environ: Mapping[str, str], note_folder: Path) -> None:
        identity = info.identity(environ)
        if identity.split() == [str(info.world_size)]:  # MPICH's variables give a job no name
            identity += _hydra_control_port() or " ".join([str(os.getuid()), *sys.argv[1:]])
        secret = environ.get(KEY_VARIABLE) or environ.get(_LAUNCHER_SECRETS.get(info.starter, ""), "")
        derived = hashlib.sha256(os.fsencode(secret + identity)).hexdigest()
        digest = hashlib.sha256(derived.encode()).hexdigest()
        self._is_drawn = not secret
        self.key = derived if secret else secrets.token_hex(32) if info.rank == 0 else ""
        self.ports = [_PORTS[int(digest[4 * n : 4 * n + 4], 16) % len(_PORTS)] for n in range(_TRIES)]
        self.address = _first_host(info, environ)
        self._is_one_host = network.is_loopback(self.address or "")
        self._info, self._started_at = info, time.monotonic()
        self._server_seen_at: float | None = None
        folders = [Path(os.path.expanduser("~")), Path(tempfile.gettempdir())]
        self._notes = Notes(f".ddp_lab-{digest[-16:]}-", folders if self._is_one_host else [note_folder, *folders])
        # Only the store that the job itself uses will do. Whoever reaches that can take the job over without a key.
        needs_store = self._is_drawn and not self._is_one_host
        self._store_port, self._store = _store_port(info, environ) if needs_store else None, None
        if self._store_port:
            self._store = StoreClient(environ["MASTER_ADDR"], str(self._store_port), f"ddp_lab/key/{digest[-16:]}")

    def listen(self) -> socket.socket:
        for port in self.ports:
            with suppress(OSError):
                listener = network.listen(port, loopback=self._is_one_host)
                self.ports = [port]  # the server of an earlier attempt may still hold another
                if self._info.world_size > 1 and (self._is_drawn or self.address is None):
                    self._notes.write(Note(self.key if self._is_drawn else "", network.own_addresses()))
                return listener
        raise Unsupported(f"Ports {self.ports} are all taken on {socket.gethostname()}. Start the job again.")

    def publish(self) -> None:
        if self._store:
            self._store.offer(self.key)

    def greet(self, hello: Hello) -> tuple[Connection, str] | None:
        """One round of calls. Raises Unsupported once it is plain that the server is up and its key will not arrive."""
        if self._info.rank == 0 and self._store_port:
            hello = replace(hello, port=self._store_port)  # the others look for the store before they are told a port
        notes = self._clues()
        for note in notes:
            addresses = [self.address] if self.address else note.addresses
            endpoints = [(address, port) for port in self.ports for address in addresses]
            if (key := self.key or note.key) and (found := greet(endpoints, key, hello)):
                self.key = key
                return found
        if not self.key and not self._store:
            self._refuse_if_locked_out(notes)
        return None

    def close(self) -> None:
        if self._store:
            self._store.close()

    def clear(self) -> None:
        self._notes.remove()
        self.close()

    def advice(self) -> str:
        if self.address is None:
            return (
                f"mpirun does not say where rank 0 runs, and it left no note in {self._notes.folders[0]}. "
                "Start in a folder that all nodes share, or pass its host as MASTER_ADDR"
                + ("." if self.key else f" and {_GIVE_A_KEY}.")
            )
        reach = f"Check that it was started, and that this node can reach port {self.ports[0]} of {self.address}."
        return reach if self.key or self._is_one_host else f"{reach} If the nodes share no folder, {_GIVE_A_KEY}."

    def _clues(self) -> list[Note]:
        """Each is worth a call, since another job or an earlier attempt may have the same name."""
        if self.key and (self.address or self._info.rank == 0):
            return [Note(self.key, network.own_addresses())]
        notes = self._notes.read()
        if self._store and time.monotonic() - self._started_at >= _NOTE_FIRST_S and (key := self._store.latest()):
            notes.append(Note(key, []))
        return notes

    def _refuse_if_locked_out(self, notes: list[Note]) -> None:
        if self._server_seen_at is None:
            addresses = [self.address] if self.address else [address for note in notes for address in note.addresses]
            if any(is_server(address, port) for address in addresses for port in self.ports):
                self._server_seen_at = time.monotonic()
        elif time.monotonic() - self._server_seen_at >= _NOTE_LAG_S:
            raise Unsupported(
                f"Rank {self._info.rank} on {socket.gethostname()} reaches rank 0, but cannot learn the job's key: "
                f"it shares none of {', '.join(map(str, self._notes.folders))} with rank 0 as the same user. "
                f"Start in a folder that all nodes share, or {_GIVE_A_KEY}."
            )


def _store_port(info: RankInfo, environ: Mapping[str, str]) -> int | None:
    """Under srun and mpirun the lab chooses the store's port, and takes the user's if that is free."""
    if not environ.get("MASTER_ADDR"):
        return None
    with suppress(KeyError, ValueError, OverflowError, OSError):
        port = int(environ["MASTER_PORT"])
        if info.rank == 0 and info.starter != "torchrun":
            network.reserve_port(loopback=False, port=port).close()
        return port
    return None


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


def _first_host(info: RankInfo, environ: Mapping[str, str]) -> str | None:
    if info.local_world_size == info.world_size:
        return network.LOOPBACK
    if environ.get("MASTER_ADDR"):
        return environ["MASTER_ADDR"]
    if info.starter != "srun":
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
