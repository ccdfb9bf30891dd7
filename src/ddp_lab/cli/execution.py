"""Runs one planned job in its folder, alone or as part of a sweep."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_lab.cli.composer import expose
from ddp_lab.cli.display import Display
from ddp_lab.cli.plan import Plan
from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import warn
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Finding, Result
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.control.server import ControlServer
from ddp_lab.launch.follower import follow
from ddp_lab.launch.launchers.base import Exporter, Launch, Scheduler, Ticket
from ddp_lab.launch.restarts import obstacle, with_restarts
from ddp_lab.launch.script_supervisor import supervise_script
from ddp_lab.launch.supervisor import refuse, supervise


def claim_output(config: DictConfig, kind: str, mark: str) -> Path:
    """The folder that hydra.run.dir or hydra.sweep.dir names."""
    expose(config)
    unresolved: Any = OmegaConf.to_container(config.hydra[kind])
    # A folder named after the time was not chosen for its exact name, and two can start in one second.
    by_time = "${now:" in str(unresolved["dir"])
    return claim(Path(str(config.hydra[kind].dir)).expanduser(), mark, key=f"hydra.{kind}.dir", may_rename=by_time)


def join_another_node(plan: Plan) -> Launch | None:
    """Where each node runs `watch` with the same command and folder, only the first one supervises."""
    folder = RunFolder(Path(str(plan.config.hydra.run.dir)).expanduser().absolute())
    deadline = time.monotonic() + 5  # the first may be writing its job
    while plan.job.launcher.name == "command" and folder.read_ending() is None and time.monotonic() < deadline:
        with suppress(InvalidInput):
            if folder.read_job()["workload"].get("command") != plan.job.workload.arguments["command"]:
                break
            if plan.job.workload.arguments.get("stop_after_steps"):
                raise Unsupported("steps= ends a command only under its own ddp-lab. Put one in front of all nodes.")
            warn(f"Another ddp-lab watches {folder.path}. This command's ranks are recorded there.")
            secrets = Secrets(os.environ)
            secrets.hide(plan.job.to_dict())
            return Launch(plan.job, folder, secrets.carriers(), program=plan.program)
        time.sleep(0.05)
    return None


@dataclass(frozen=True)
class Prepared:
    """A job whose folder is written, and which is queued if its launcher is a scheduler."""

    launch: Launch
    refusal: InvalidInput | Unsupported | None = None
    ticket: Ticket | None = None


def execute(plan: Plan, path: Path, display: Display, server: ControlServer | None = None) -> Result:
    """With a `server`, the ranks have been started already."""
    return finish(prepare(plan, path, server), display)


def prepare(plan: Plan, path: Path, server: ControlServer | None = None) -> Prepared:
    try:
        launch = replace(plan.write(path), server=server)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {path}: {error.strerror}. Choose another output_root.") from None
    launcher = plan.launcher
    refusal = plan.refusal or obstacle(plan.job, can_start_again=server is None and not isinstance(launcher, Exporter))
    return Prepared(launch, refusal) if refusal or not isinstance(launcher, Scheduler) else _queue(launch, launcher)


def finish(job: Prepared, display: Display, behind: Sequence[Ticket] = ()) -> Result:
    launch = job.launch

    def on_restart(cause: Finding, sentence: str) -> None:
        display.finding(cause)
        display.line(sentence, "bold yellow")

    if job.refusal is not None:
        result = refuse(launch, job.refusal)
    elif job.ticket is not None:
        attempts = _queued_attempts(job, display, behind)
        result = with_restarts(launch, lambda: next(attempts), on_restart)
    elif launch.program is not None:
        result = with_restarts(launch, lambda: supervise_script(launch, display.finding), on_restart)
    else:
        with display.progress(launch) as on_tick:
            result = with_restarts(launch, lambda: supervise(launch, on_tick, display.finding), on_restart)
    display.summary(result, launch.folder)
    return result


def _queue(launch: Launch, scheduler: Scheduler) -> Prepared:
    try:
        return Prepared(launch, ticket=scheduler.submit(launch))
    except (InvalidInput, Unsupported) as refusal:
        return Prepared(launch, refusal)


def _queued_attempts(job: Prepared, display: Display, behind: Sequence[Ticket]) -> Iterator[Result]:
    """Each further result that is asked for queues the job anew, so it may get other nodes."""
    while job.ticket is not None:
        with display.queued(job.launch, job.ticket.name) as on_state:
            result = follow(job.launch, job.ticket, on_state, display.finding, behind)
        yield result
        job = _queue(job.launch, job.launch.job.launcher.build())
    if job.refusal is not None:
        yield refuse(job.launch, job.refusal)


def export(plan: Plan, path: Path, display: Display) -> Result | None:
    """For a launcher that only writes a file. There is a result only if it refuses."""
    job, launcher = prepare(plan, path), plan.launcher
    assert isinstance(launcher, Exporter)
    if job.refusal is not None:
        return finish(job, display)
    try:
        for line in launcher.export(job.launch):
            display.line(line)
    except (InvalidInput, Unsupported) as refusal:
        return finish(replace(job, refusal=refusal), display)
    return None


def exit_status(results: Sequence[Result]) -> int:
    if (
        len(results) == 1
        and (own := results[0].exit_status) is not None
        and (own or results[0].status == "interrupted")
    ):
        return own  # of the user's own command
    statuses = {result.status for result in results}
    if "interrupted" in statuses:
        return 130
    if "failed" in statuses:
        return 1
    return 2 if "invalid" in statuses or statuses == {"unsupported"} else 0
