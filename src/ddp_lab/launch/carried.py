"""What each task of a Slurm job or a TrainJob runs: a job that was composed elsewhere, and carried here."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from ddp_lab.cli.external import join
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, add_import_paths, locate
from ddp_lab.core.rank_info import find_seat
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.launchers.base import JOB_VARIABLE, Launch
from ddp_lab.launch.launchers.linked import start_limit_s
from ddp_lab.training.workload import Program


def main(run_dir: str | None = None) -> None:
    """Slurm's tasks get the folder that was written at submission. A TrainJob has its job in a variable."""
    seat = find_seat(os.environ)
    if seat is None:
        sys.exit("ddp_lab: this is a rank's command. Start it with torchrun, srun or mpirun.")
    parcel: dict[str, Any] = {"folder": run_dir, "job": RunFolder(Path(run_dir)).read_job()} if run_dir else _parcel()
    job, path = Job.from_dict(parcel["job"]), Path(parcel["folder"])

    def supervise(server: ControlServer) -> int:
        from ddp_lab.cli.display import Display
        from ddp_lab.cli.execution import Prepared, exit_status, finish

        folder = RunFolder(path if run_dir else claim(path, JOB_FILE, key="kubeflow.mount_path", may_rename=True))
        if not run_dir:
            folder.write_hydra(".hydra", parcel["hydra"])
            folder.write_job(parcel["job"])
        program = tuple(job.workload.build().arguments()) if _is_program(job) else None
        refusal = None
        if (seat.world_size, seat.nodes) != (job.world_size, job.nodes):
            refusal = InvalidInput(
                f"The job has world_size={job.world_size} and nodes={job.nodes}, but {seat.starter} started "
                f"{seat.world_size} ranks on {seat.nodes} nodes. Remove the options that set sizes of their own."
            )
        launch = Launch(job, folder, {}, program=program, server=server)
        return exit_status([finish(Prepared(launch, refusal), Display(stderr=program is not None))])

    def without_rank_0(waited_s: float, advice: str) -> int | None:
        if waited_s < start_limit_s(job.timeout_s):
            return None
        print(f"error: rendezvous_failure: rank {seat.rank} heard nothing of rank 0. {advice}", file=sys.stderr)
        return 1

    os._exit(join(seat, supervise, without_rank_0, note_folder=path if run_dir else Path(job.kubeflow.mount_path)))


def _parcel() -> dict[str, Any]:
    if JOB_VARIABLE not in os.environ:
        sys.exit(f"ddp_lab: {JOB_VARIABLE} is not set. This command belongs in a manifest from launcher=kubeflow.")
    return json.loads(os.environ.pop(JOB_VARIABLE))


def _is_program(job: Job) -> bool:
    add_import_paths(job.origin.import_paths)
    try:
        return issubclass(locate(job.workload.target, "workload"), Program)
    except InvalidInput:  # only the ranks' interpreter can load it, and a Program is always the lab's own
        return False


if __name__ == "__main__":
    main()
