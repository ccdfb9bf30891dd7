"""launcher=accelerate: the real `accelerate launch`, on this host."""

import importlib.util
import os
from pathlib import Path

import yaml

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.job import Job
from ddp_lab.core.network import LOOPBACK, reserve_port
from ddp_lab.core.rank_info import RankInfo
from ddp_lab.launch.launchers.base import Launch, Launcher, Ranks, boot_arguments, interpreter
from ddp_lab.launch.launchers.program import ProgramRanks
from ddp_lab.launch.launchers.torchrun import elastic
from ddp_lab.workloads.data.text import read_text

_PLAIN_DDP = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "mixed_precision": "no"}
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Accelerate(Launcher):
    def check(self, job: Job) -> None:
        super().check(job)
        _config(job)

    def start(self, launch: Launch) -> Ranks:
        job, environment, config = launch.job, launch.environment(), _config(launch.job)
        if job.python is None and importlib.util.find_spec("accelerate") is None:
            raise Unsupported("launcher=accelerate needs Accelerate. Install it with `pip install accelerate`.")
        # Without a file of its own, `accelerate launch` would read the user's default one.
        config_file = launch.folder.write_launcher_file("accelerate.yaml", yaml.safe_dump(config))
        with reserve_port(loopback=True) as reservation:  # Accelerate refuses a port that is still bound
            port = str(reservation.getsockname()[1])
        options = [f"--config_file={config_file}", f"--num_processes={job.world_size}", "--num_machines=1"]
        options += ["--machine_rank=0", f"--main_process_port={port}", "--max_restarts=0", "--monitor_interval=0.5"]
        entry = elastic("ddp_lab.launch.rank", launch.folder.path)
        is_plain = str(config.get("distributed_type")).upper().startswith(("NO", "MULTI_"))
        if is_plain and job.world_size > 1:
            options.append("--multi_gpu")  # with --cpu it would start one process
        elif is_plain:  # a plain subprocess, which is told nothing of a group
            entry = boot_arguments("ddp_lab.launch.rank", launch.folder.path)
            environment |= RankInfo(0, 1, 0, 1).variables() | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
        if job.device == "cpu" or not any(map(os.path.exists, _GPU_DEVICES)):
            environment.setdefault("ACCELERATE_USE_CPU", "true")  # else each rank believes that it is alone
        command = [interpreter(job), "-m", "accelerate.commands.launch", *options, *job.accelerate.args, *entry]
        return ProgramRanks("accelerate", command, environment, launch)


def _config(job: Job) -> dict[str, object]:
    if job.accelerate.config_file is None:
        return dict(_PLAIN_DDP)
    path = Path(job.accelerate.config_file).expanduser()
    if not path.is_file():
        raise InvalidInput(f"accelerate.config_file={path} is not a file. Make one with `accelerate config`.")
    try:
        config = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InvalidInput(f"accelerate.config_file={path} is no YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise InvalidInput(f"accelerate.config_file={path} has no distributed_type. Make one with `accelerate config`.")
    return config | ({"distributed_type": "NO"} if config["distributed_type"] is False else {})  # a bare NO
