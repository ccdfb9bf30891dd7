"""Joins the tasks of a Slurm job or a TrainJob, whose job was composed elsewhere and carried here."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, add_import_paths, locate
from ddp_lab.core.rank_info import find_rank_info
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.external import join
from ddp_lab.launch.launchers.base import JOB_VARIABLE, Launch
from ddp_lab.launch.launchers.connected import start_limit_s
from ddp_lab.training.workload import Program


def join_carried(run_dir: str | None, finish: Callable[[Launch, InvalidInput | None], int]) -> int:
    """Slurm's tasks get the folder that was written at submission. A TrainJob has its job in a variable.

    `finish` runs once, beside rank 0, with the job and any reason to refuse it. All tasks return its exit status.
    """
    info = find_rank_info(os.environ)
    if info is None:
        sys.exit("ddp_lab: this is a rank's command. Start it with torchrun, srun or mpirun.")
    carried = _read(run_dir)
    job, path = Job.from_dict(carried["job"]), Path(carried["folder"])

    def supervise(server: ControlServer) -> int:
        folder = RunFolder(path if run_dir else claim(path, JOB_FILE, key="kubeflow.mount_path", may_rename=True))
        if not run_dir:
            folder.write_hydra(".hydra", carried["hydra"])
            folder.write_job(carried["job"])
        program = tuple(job.workload.build().arguments(job)) if _is_program(job) else None
        refusal = None
        if (info.world_size, info.nodes) != (job.world_size, job.nodes):
            refusal = InvalidInput(
                f"The job has world_size={job.world_size} and nodes={job.nodes}, but {info.starter} started "
                f"{info.world_size} ranks on {info.nodes} nodes. Remove the options that set sizes of their own."
            )
        return finish(Launch(job, folder, {}, program=program, server=server), refusal)

    def without_rank_0(waited_s: float, advice: str) -> int | None:
        if waited_s < start_limit_s(job.timeout_s):
            return None
        print(f"error: rendezvous_failure: rank {info.rank} heard nothing of rank 0. {advice}", file=sys.stderr)
        return 1

    return join(info, supervise, without_rank_0, note_folder=path if run_dir else Path(job.kubeflow.mount_path))


def _read(run_dir: str | None) -> dict[str, Any]:
    if run_dir:
        return {"folder": run_dir, "job": RunFolder(Path(run_dir)).read_job()}
    if JOB_VARIABLE not in os.environ:
        sys.exit(f"ddp_lab: {JOB_VARIABLE} is not set. This command belongs in a manifest from launcher=kubeflow.")
    return json.loads(os.environ.pop(JOB_VARIABLE))


def _is_program(job: Job) -> bool:
    add_import_paths(job.origin.import_paths)
    try:
        return issubclass(locate(job.workload.target, "workload"), Program)
    except InvalidInput:  # only the ranks' interpreter can load it, and a Program is always the lab's own
        return False
