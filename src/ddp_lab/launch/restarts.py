"""`max_restarts`: starts a job that lost a rank again, in the same folder, where its ranks find its checkpoints."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ddp_lab.analysis.conclusion import is_a_loss
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job, locate
from ddp_lab.core.runs.attempts import set_aside
from ddp_lab.core.runs.checkpoints import newest_intact
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Finding, Result
from ddp_lab.launch.launchers.base import Launch
from ddp_lab.launch.signals import noting_signals
from ddp_lab.training.workload import TrainingWorkload

_SCHEDULERS_LOSSES = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY")  # and no cancelling or time limit


def obstacle(job: Job, *, can_start_again: bool) -> InvalidInput | None:
    """Why this job's keys for checkpoints and restarts could have no effect."""
    if job.max_restarts and not can_start_again:
        return InvalidInput(
            f"max_restarts={job.max_restarts}, but under launcher={job.launcher.name} the lab does not start the "
            "ranks, and so cannot start them again. Use max_restarts=0, and rerun the job with resume_from."
        )
    keys = [key for key in ("checkpoint_every", "resume_from") if getattr(job, key) is not None]
    with suppress(InvalidInput):  # only the ranks' interpreter can load that workload
        if keys and not issubclass(locate(job.workload.target, "workload"), TrainingWorkload):
            return InvalidInput(
                f"{keys[0]} needs the lab's training loop, which workload={job.workload.name} does not use. "
                f"Use {keys[0]}=null."
            )
    return None


def with_restarts(launch: Launch, attempt: Callable[[], Result], on_restart: Callable[[Finding, str], None]) -> Result:
    """`attempt` runs the job once and concludes it. `on_restart` gets the cause, and a sentence on what comes next."""
    most = 0 if launch.server else launch.job.max_restarts  # whoever queued such a job queues it again
    with noting_signals() as signals:
        result = attempt()
        for number in range(1, most + 1):
            cause = None if signals else lost_rank(result, launch.folder)
            if cause is None:
                break
            try:
                checkpoint = newest_intact(launch.folder.path)[0]
                failed = set_aside(launch.folder, checkpoint.manifest.step if checkpoint else 0)
                failed.write_result(replace(result, status="failed"))  # a drill passes by failing as it should
            except OSError as error:
                print(f"warning: no restart, since {launch.folder.path} cannot be written: {error}", file=sys.stderr)
                with suppress(OSError):
                    launch.folder.write_result(result)  # it may have been moved already
                break
            start = f"step {checkpoint.manifest.step}" if checkpoint else "where the job began"
            evidence = failed.path.relative_to(launch.folder.path)
            on_restart(cause, f"Restart {number} of {most}, from {start}. The failed attempt is in {evidence}.")
            result = attempt()
    return result


def lost_rank(result: Result, folder: RunFolder) -> Finding | None:
    """The root cause, if it is one that a restart may get over."""
    cause = next((finding for finding in result.findings if finding.severity == "error"), None)
    if cause is None or result.status not in ("failed", "passed"):
        return None
    ending = folder.read_ending()
    if ending and ending.scheduler:
        return cause if any(state in ending.scheduler for state in _SCHEDULERS_LOSSES) else None
    return cause if is_a_loss(cause) else None
