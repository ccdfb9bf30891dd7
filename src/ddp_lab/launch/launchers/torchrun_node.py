"""Runs on each node of a torchrun job: reports that the node is up, starts torchrun, and ends it afterwards."""

import subprocess
import sys
import threading
from contextlib import suppress

from ddp_lab.core.network import reserve_port
from ddp_lab.launch.control.connection import Connection
from ddp_lab.launch.control.handshake import Dismissed, Hello, await_welcome, greet_supervisor
from ddp_lab.launch.launchers.torchrun import elastic


def main(node: str, ranks_on_node: str, *arguments: str) -> None:
    reservation, share = reserve_port(loopback=False), int(ranks_on_node)
    connection, server_address = greet_supervisor(
        Hello(int(node) * share, reservation.getsockname()[1], share, is_node=True)
    )
    try:
        welcome = await_welcome(connection)
    except Dismissed as dismissal:
        sys.exit(dismissal.status)
    meeting = [
        f"--node-rank={node}",
        f"--master-addr={welcome['master_address'] or server_address}",
        f"--master-port={welcome['master_port']}",
    ]
    torchrun = subprocess.Popen([sys.executable, *arguments, *meeting, *elastic("ddp_lab.launch.member")])
    threading.Thread(target=_end_with_the_job, args=(connection, torchrun, welcome["is_program"]), daemon=True).start()
    sys.exit(torchrun.wait())


def _end_with_the_job(connection: Connection, torchrun: "subprocess.Popen[bytes]", is_program: bool) -> None:
    """Ending ssh ends nothing on the other side, and torchrun would wait for a missing node for minutes."""
    try:
        while connection.receive()[0]["status"] is None:
            pass
    except (EOFError, OSError):
        if is_program:  # it outlives its supervisor
            return
    for end in (torchrun.terminate, torchrun.kill):
        with suppress(subprocess.TimeoutExpired):
            torchrun.wait(2)
        end()
