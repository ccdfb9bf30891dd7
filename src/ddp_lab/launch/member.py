"""What a launcher across hosts starts for each rank. It gets the job from the control server, and runs the rank."""

import os
import shutil
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ddp_lab.core import network
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, add_import_paths
from ddp_lab.core.rank_info import RankInfo, find_rank_info
from ddp_lab.core.runs.folder import RankFiles, RunFolder
from ddp_lab.core.runs.mirror import node_folder
from ddp_lab.core.runs.records import Report
from ddp_lab.core.secrets import Secrets, placeholders_in
from ddp_lab.distributed.backends import loopback
from ddp_lab.distributed.backends.base import RUN_ID_VARIABLE
from ddp_lab.distributed.machine import usable_cores
from ddp_lab.launch.agent.parent import run_as_child
from ddp_lab.launch.agent.sidecar import start_sidecar
from ddp_lab.launch.control import KEY_VARIABLE, SERVER_VARIABLE
from ddp_lab.launch.control.client import ParentClient, SidecarClient
from ddp_lab.launch.control.connection import Connection
from ddp_lab.launch.control.handshake import Dismissed, Hello, await_welcome, greet_supervisor
from ddp_lab.launch.launchers.base import boot_arguments, interpreter, with_job_variables
from ddp_lab.recorder.inject import Watch, script_environment


def main() -> NoReturn:
    info = find_rank_info(os.environ)
    if info is None:
        sys.exit("ddp_lab: the launcher has set none of the variables that give a process its rank.")
    os._exit(take_part(info, greet_supervisor))


def take_part(
    info: RankInfo,
    greet: Callable[[Hello], tuple[Connection, str]],
    find_secrets: Callable[[], Mapping[str, str]] = dict,
) -> int:
    """Returns the job's exit status. `find_secrets` gives the secrets that this process was not given."""
    reservation = network.reserve_port(loopback=info.nodes == 1) if info.rank == 0 else None
    try:
        connection, server_address = greet(Hello(info.rank, reservation.getsockname()[1] if reservation else None))
        welcome = await_welcome(connection)
    except Dismissed as dismissal:
        return dismissal.status
    with suppress(OSError, TypeError):
        os.chdir(welcome["cwd"])
    if placeholders_in(Secrets(os.environ).reveal(welcome["job"])):
        os.environ.update(find_secrets())
    job = Job.from_dict(Secrets(os.environ).reveal(welcome["job"]))
    folder, is_shared = _find_folder(Path(welcome["folder"]), welcome["run_id"], welcome["job"])
    files = folder.rank(info.rank)
    connection.send("ready", shares_folder=is_shared)

    def start_rank() -> int:
        # A fresh interpreter, since the loader and Python read some of the job's variables at their start.
        try:
            python, environment = interpreter(job), _environment(job, info, welcome, server_address, connection.near)
            if welcome["is_program"]:
                become_script(python, environment)
            os.execve(python, [python, *boot_arguments("ddp_lab.launch.rank_process", folder.path)], environment)
        except InvalidInput as error:
            files.write(Report.of_refusal(InvalidInput(f"On {socket.gethostname()}: {error}")))
        return 2

    def become_script(python: str, environment: dict[str, str]) -> NoReturn:
        def connect(own_files: RankFiles) -> SidecarClient:
            client = SidecarClient(connection, own_files, shares_folder=is_shared, hang_timeout_s=job.hang_timeout_s)
            client.awaited = welcome["is_beside_rank_0"]
            client.start()
            return client

        add_import_paths(job.origin.import_paths)
        arguments, sidecar = job.workload.build().arguments(job), start_sidecar(files, connect)
        is_ours = job.launcher.name != "external"
        watch = Watch(
            str(folder.path), placed_by_lab=is_ours, awaited_sidecar=sidecar if welcome["is_beside_rank_0"] else None
        )
        environment = script_environment(environment, watch, as_torchrun=is_ours or info.starter != "torchrun")
        os.execve(python, [python, "-u", *arguments], environment)

    if welcome["is_program"] and shutil.which(os.path.expanduser(job.python or sys.executable)):
        return start_rank()
    client = ParentClient(connection, files, shares_folder=is_shared, hang_timeout_s=job.hang_timeout_s)
    return client.finish(run_as_child(start_rank, files, client))


def _find_folder(path: Path, run_id: str, job: dict[str, Any]) -> tuple[RunFolder, bool]:
    """This node's run folder, and whether it is the supervisor's own."""
    RunFolder(path).refresh()
    contact = RunFolder(path).read_contact()
    if contact is not None and contact.run_id == run_id:
        return RunFolder(path), True
    return node_folder(path, run_id, job), False


def _environment(
    job: Job, info: RankInfo, welcome: Mapping[str, Any], server_address: str, near: str
) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in (SERVER_VARIABLE, KEY_VARIABLE)}
    environment = with_job_variables(own, job, info.local_world_size, _cores_of(info), welcome["is_program"])
    if not welcome["is_program"]:
        environment[RUN_ID_VARIABLE] = welcome["run_id"]
    elif info.starter == "torchrun" and job.launcher.name == "external":
        return environment  # the script has all that it would have had
    if info.starter == "torchrun":
        environment = info.variables(guess=welcome["is_program"]) | environment
        if "LOCAL_WORLD_SIZE" not in environment and not {**own, **job.env}.get("OMP_NUM_THREADS"):
            del environment["OMP_NUM_THREADS"]  # its share is known only once the ranks have met
    elif info.nodes == 1:
        environment = loopback.variables(welcome["master_port"], environment | info.variables())
    else:
        environment |= info.variables()
        environment |= {"MASTER_ADDR": welcome["master_address"] or server_address}
        environment |= {"MASTER_PORT": str(welcome["master_port"])}
    if info.nodes > 1 and _is_misnamed() and (interface := network.interfaces().get(near)):
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    return environment


def _is_misnamed() -> bool:
    """gloo listens where the host's name points, and Debian's points to loopback."""
    return network.is_loopback(network.resolve(socket.gethostname()) or network.LOOPBACK)


def _cores_of(info: RankInfo) -> int | None:
    """Those that the launcher has given this rank for its own."""
    cores = os.environ.get("SLURM_CPUS_PER_TASK")
    return min(int(cores), usable_cores()) if cores and info.starter == "srun" else None
