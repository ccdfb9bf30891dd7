"""The default command and `watch`, where the user's own launcher has started this process as one of the ranks."""

import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence

from hydra.types import RunMode

from ddp_lab.cli.composer import Composer
from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import claim_output, execute, exit_status
from ddp_lab.cli.plan import Plan, plan
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import warn
from ddp_lab.core.rank_info import RankInfo, find_rank_info
from ddp_lab.core.runs.folder import JOB_FILE
from ddp_lab.core.runs.records import Contact, Ending
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.external import join
from ddp_lab.launch.launchers.base import interpreter, with_job_variables
from ddp_lab.launch.launchers.connected import start_limit_s
from ddp_lab.launch.supervisor import record_conclusion


def recognise(overrides: Sequence[str]) -> RankInfo | None:
    """Which rank this is, if it is to join ranks that are already there. A typed launcher= has the last word."""
    info, typed = find_rank_info(os.environ), _typed_value(overrides, "launcher")
    if info is None or typed is not None:
        return info if typed == "external" else None
    # A single task, as in `srun -n1 ./study.sh`, is a way to get onto a node.
    return None if info.starter == "srun" and info.world_size == 1 else info


def _typed_value(overrides: Sequence[str], key: str) -> str | None:
    values = [text.partition("=")[2] for text in overrides if text.lstrip("+").startswith(f"{key}=")]
    return values[-1] if values else None


def run_as_rank(info: RankInfo, composer: Composer, overrides: Sequence[str], *, is_sweep: bool) -> int:
    """Rank 0's config is the job's. Another rank composes only for its secrets, or when rank 0 is missing."""

    @functools.cache
    def planned() -> Plan:
        return _plan(info, composer, overrides, is_sweep)

    def supervise(server: ControlServer) -> int:
        with composer.explaining_errors():
            path = claim_output(planned().config, "run", JOB_FILE)
        return exit_status([execute(planned(), path, Display(stderr=planned().program is not None), server)])

    def find_secrets() -> Mapping[str, str]:
        secrets = Secrets(os.environ)
        secrets.hide(planned().job.to_dict())
        return secrets.carriers()

    def without_rank_0(waited_s: float, advice: str) -> int | None:
        limit_s = start_limit_s(planned().job.timeout_s)
        if waited_s < limit_s:
            return None
        if info.local_rank == 0 or info.rank == 1:  # one rank speaks for its node
            _conclude_without_rank_0(info, planned(), [f"nothing was heard of it for {limit_s:g} s", advice])
        else:
            time.sleep(2)  # the launcher ends that one when this one fails
        return 1

    def go_alone(reason: str) -> None:
        """Under torchrun's variables, a script needs nothing from the lab."""
        job, program = planned().job, planned().program
        if program is not None and info.starter == "torchrun" and not job.workload.arguments.get("sandbox"):
            warn(f"Rank {info.rank} runs unwatched. {reason}")
            python = interpreter(job)
            os.execve(python, [python, "-u", *program], with_job_variables(os.environ, job, 1, None, is_program=True))

    return join(info, supervise, without_rank_0, find_secrets, go_alone=go_alone)


def _plan(info: RankInfo, composer: Composer, overrides: Sequence[str], is_sweep: bool) -> Plan:
    refusal = InvalidInput(
        f"A sweep cannot run inside {info.starter}: each job needs fresh ranks, and these were started once. "
        "Let the lab start them (launcher=slurm, mpirun or torchrun), or loop over the values in your shell."
    )
    if is_sweep:
        raise refusal
    sizes = {"world_size": info.world_size, "nodes": info.nodes}
    for key, size in sizes.items():
        if (typed := _typed_value(overrides, key)) not in (None, str(size)):
            raise InvalidInput(
                f"{key}={typed}, but {info.starter} has started {size}. Remove it, or add launcher=local "
                "if this process is to start ranks of its own."
            )
    config = composer.compose([*(text for text in overrides if text != "launcher=external"), "launcher=external"])
    if config.hydra.mode == RunMode.MULTIRUN or config.hydra.sweeper.get("params"):
        raise refusal
    config.merge_with(sizes)
    config.hydra.mode = RunMode.RUN
    job_plan = plan(composer, config)
    if job_plan.refusal is not None:
        raise job_plan.refusal
    return job_plan


def _conclude_without_rank_0(info: RankInfo, job_plan: Plan, detail: list[str]) -> None:
    try:
        launch = job_plan.write(claim_output(job_plan.config, "run", JOB_FILE))
    except InvalidInput as error:  # as when another node has done this already
        print(f"error: rank {info.rank} heard nothing of rank 0. {detail[-1]} {error}", file=sys.stderr)
        return
    launch.folder.write_contact(Contact("", absent=[0], detail=detail))
    launch.folder.write_ending(Ending(time.time(), "failed"))
    Display(stderr=launch.program is not None).summary(record_conclusion(launch), launch.folder)
