"""A real Slurm with two nodes on this host's loopback, apart from any Slurm that is installed for use."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import wait_for

_CONFIG = """\
ClusterName=lab
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmctldPidFile={home}/controller.pid
SlurmctldLogFile={home}/controller.log
SlurmdSpoolDir={home}/%n
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait=10
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


def why_unavailable():
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        return "a Slurm of its own needs root, slurm-wlm and munge"
    return None


@contextlib.contextmanager
def two_nodes():
    """Yields the path for SLURM_CONF."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as daemons:
        home = Path(folder)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        with contextlib.ExitStack() as sockets:
            ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, ports=ports, host=host))
        environment = {**os.environ, "SLURM_CONF": str(home / "slurm.conf")}

        def run(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60).stdout

        def serve(*command):
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            daemons.callback(process.wait, 30)
            daemons.callback(process.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        serve("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        wait_for((home / "munge.socket").exists, 30)
        serve("slurmctld", "-D")
        for node in ("n1", "n2"):
            serve("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "--noheader", "--format=%D %t").split() == ["2", "idle"], 60)
        try:
            yield environment["SLURM_CONF"]
        finally:
            run("scancel", "--partition=main")
            wait_for(lambda: not run("squeue", "--noheader"), 30)
