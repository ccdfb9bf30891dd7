"""launcher=mpirun: Open MPI's or MPICH's, with any backend."""

import functools
import os
import re
import subprocess
from itertools import zip_longest
from pathlib import Path

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.job import Job
from ddp_lab.core.network import is_this_host
from ddp_lab.launch.launchers.base import Launch, Launcher, Ranks, boot_arguments, remote_interpreter, require_program
from ddp_lab.launch.launchers.connected import ConnectedRanks, Starter, carried, open_server
from ddp_lab.launch.launchers.program import ProgramRanks

INSTALL = "Install Open MPI or MPICH (`apt install openmpi-bin`, `module load openmpi`), or set mpirun.program."
_ALLOCATIONS = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}  # in which mpirun finds the hosts by itself
_HOST_LISTS = ("H", "host", "hosts", "hostlist", "add-host")
_HOST_FILES = ("f", "hostfile", "machinefile", "machine", "default-hostfile", "add-hostfile")
_HOST_FILE_VARIABLES = (
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
)
_PLACEMENTS = ("rf", "rankfile", "app", "configfile")  # options whose files may name hosts among other things


class Mpirun(Launcher):
    spans_hosts = True

    def check(self, job: Job) -> None:
        super().check(job)
        if job.mpirun.hostfile is not None and not Path(job.mpirun.hostfile).expanduser().is_file():
            raise InvalidInput(f"mpirun.hostfile={job.mpirun.hostfile} is not a file.")
        if job.nodes > 1 and not _hosts(job):
            raise InvalidInput(f"nodes={job.nodes}, but mpirun knows no other host. Set mpirun.hostfile.")

    def start(self, launch: Launch) -> Ranks:
        job = launch.job
        program = require_program(job.mpirun.program, INSTALL)
        is_open = is_open_mpi(program)
        server, variables = open_server(job.world_size, loopback=not _may_leave_this_host(job))
        # mpirun itself reads some of the job's variables, such as OMPI_MCA_btl.
        for_mpi = {name: value for name, value in job.env.items() if name.startswith(("OMPI_", "PRTE_", "HYDRA_"))}
        environment = launch.inherited() | {name: value for name, value in for_mpi.items() if value} | variables
        hostfile = [os.path.expanduser(job.mpirun.hostfile)] if job.mpirun.hostfile else []
        if is_open:
            options = [*open_mpi_options(job), *(["--hostfile"] if hostfile else []), *hostfile]
            options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            for name in (*carried(environment), *(name for name in ("PATH", "LD_LIBRARY_PATH") if name in environment)):
                options += ["-x", name]
        else:  # MPICH passes all variables on by itself
            options = ["-n", str(job.world_size), "-ppn", str(job.world_size // job.nodes)]
            options += [*(["-f"] if hostfile else []), *hostfile, *job.mpirun.args]
        command = [program, *options, remote_interpreter(job), *boot_arguments("ddp_lab.launch.member")]
        ranks = ProgramRanks("mpirun", command, environment, launch)
        return ConnectedRanks(launch, server, [Starter(ranks, range(job.world_size))])


def open_mpi_options(job: Job) -> list[str]:
    """Consecutive ranks on each node, and free to use its cores, as under torchrun, unless the user says otherwise."""
    defaults = {"map-by": f"ppr:{job.world_size // job.nodes}:node:OVERSUBSCRIBE", "bind-to": "none"}
    chosen = {argument.lstrip("-").partition("=")[0] for argument in job.mpirun.args}
    options = [word for name, value in defaults.items() if name not in chosen for word in (f"--{name}", value)]
    return ["-n", str(job.world_size), *options, *job.mpirun.args]


@functools.cache
def is_open_mpi(program: str) -> bool:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unsupported(f"{program} does not run: {error}. {INSTALL}") from None
    if any(mark in answer.stdout for mark in ("Open MPI", "OpenRTE")):
        return True
    if any(mark in answer.stdout for mark in ("HYDRA", "Intel(R) MPI")):
        return False
    said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    raise Unsupported(f"{program} is neither Open MPI's nor MPICH's: it says {said!r}. {INSTALL}")


def _hosts(job: Job) -> list[str | None]:
    """Those that mpirun is given. None stands for hosts that it finds in a way of its own."""
    environ = {name: value for name, value in {**os.environ, **job.env}.items() if value}
    files = [job.mpirun.hostfile, *map(environ.get, _HOST_FILE_VARIABLES)]
    hosts: list[str | None] = []
    for word, following in zip_longest(job.mpirun.args, job.mpirun.args[1:], fillvalue=""):
        name, _, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in _HOST_LISTS:
            hosts += [host.partition(":")[0] for host in (value or following).split(",")]
        elif (word.startswith("-") and name in _HOST_FILES) or word.endswith("_default_hostfile"):
            files.append(value or following)
        elif (word.startswith("-") and name in _PLACEMENTS) or "file=" in word.lower().partition(":")[2]:
            hosts.append(None)  # the second as in --map-by rankfile:file=ranks.txt
    for file in filter(None, files):
        try:
            hosts += re.findall(r"^\s*([^\s:#]+)", Path(file).expanduser().read_text(), re.MULTILINE) or [None]
        except (OSError, ValueError):
            hosts.append(None)
    # salloc's shell, which has no SLURMD_NODENAME, may be on a login node.
    is_on_the_only_node = environ.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in environ
    return hosts + ([None] if environ.keys() & _ALLOCATIONS and not is_on_the_only_node else [])


def _may_leave_this_host(job: Job) -> bool:
    return not all(host and is_this_host(host) for host in _hosts(job))
