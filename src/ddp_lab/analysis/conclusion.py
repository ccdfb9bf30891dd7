"""From a run folder to its result.json."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ddp_lab.analysis.diagnosis.coverage import coverage
from ddp_lab.analysis.diagnosis.rules import diagnose
from ddp_lab.analysis.drill import score
from ddp_lab.analysis.lost_work import with_lost_work
from ddp_lab.core.job import Job
from ddp_lab.core.phrases import counted, ranks_phrase
from ddp_lab.core.runs.attempts import earlier_attempts, of_command
from ddp_lab.core.runs.events import Joined, Joining
from ddp_lab.core.runs.evidence import Evidence, read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.git_state import record_git_state
from ddp_lab.core.runs.records import Check, Ending, Finding, Report, Result, Status

# Wrong numbers and mismatched collectives are not among them: from a checkpoint they would only come again.
_LOSSES = ("crash", "stall", "missing_collective", "transport_stall", "rendezvous_failure")
_PROFILED = "The profiler slows the traced steps, so their times are not representative."


def conclude(folder: RunFolder, ending: Ending | None = None) -> Result:
    job, evidence = Job.from_dict(folder.read_job()), read_evidence(folder, ending=ending)
    result, attempts = _of_attempt(job, folder, evidence), earlier_attempts(folder)
    if job.launcher.name == "command":
        return _with_earlier_jobs(result, job, folder)
    result = score(result, job, folder, evidence, earlier=[attempt.read_result() for attempt in attempts])
    return with_lost_work(result, folder, attempts) if attempts else result


def is_a_loss(finding: Finding) -> bool:
    """Whether a restart may get over it."""
    return finding.kind in _LOSSES and finding.cause != "no_group"


def _with_earlier_jobs(result: Result, job: Job, run: RunFolder) -> Result:
    """What the user's command ran before its last job: attempts that it restarted, and other jobs."""
    folders = of_command(run)
    programs = [world and world.program for world in map(RunFolder.read_world, folders)]
    restarted, findings, notes = [], [], []
    for index, folder in enumerate(folders[:-1]):
        earlier = _of_attempt(job, folder, read_evidence(folder))
        with suppress(OSError):
            folder.write_result(earlier)
        place = f"attempts/{folder.path.name}"
        errors = [finding for finding in earlier.findings if finding.severity == "error"]
        if errors and all(map(is_a_loss, errors)) and programs[index] in programs[index + 1 :]:
            restarted.append(folder)
            findings.append(
                replace(errors[0], severity="warning", message=f"Before a restart, in {place}: {errors[0].message}")
            )
            continue
        size = counted(earlier.world_size, "rank")
        notes.append(f"The command ran an earlier job on {size}, which {earlier.status}. It is in {place}.")
        own = [finding for finding in earlier.findings if finding.kind != "oversubscribed"]
        findings += [replace(finding, message=f"In {place}: {finding.message}") for finding in own]
        if earlier.status == "failed" and result.status == "passed":
            result = replace(result, status="failed")
    findings = sorted([*findings, *result.findings], key=lambda finding: finding.severity != "error")
    result = replace(result, findings=findings, notes=result.notes + notes)
    return with_lost_work(result, run, restarted) if restarted else result


def _of_attempt(job: Job, folder: RunFolder, evidence: Evidence) -> Result:
    from ddp_lab.analysis.summary import summarise  # NumPy starts threads, and ranks may yet be forked from here

    record_git_state(folder)
    reports = [rank.report for rank in evidence.ranks if rank.report]
    refusal = next((report for report in reports if report.refusal), None)
    findings = diagnose(evidence)
    has_error = any(finding.severity == "error" for finding in findings)
    checks = _merge_checks(reports) + _unseen_check(evidence)
    env = next((rank.env for rank in evidence.ranks if rank.env), {})

    metrics = summarise([folder.rank(rank) for rank in range(len(evidence.ranks))])
    info: dict[str, object] = {}
    for report in reversed(reports):
        metrics |= report.metrics
        info |= report.info
    profiled = [_PROFILED] if job.profile == "torch" and metrics else []
    launcher_error = evidence.ending.launcher_error if evidence.ending and not has_error else None
    return Result(
        status=_status(evidence, refusal, checks, has_error),
        workload=job.workload.name,
        world_size=len(evidence.ranks),
        backend=env.get("backend") or job.backend.name,
        launcher=job.launcher.name,
        precision=job.precision.name,
        label=job.name,
        device=env.get("device", "").partition(":")[0] or None,
        error=refusal.error if refusal else launcher_error,
        metrics=metrics,
        info=info,
        tables={name: rows for report in reversed(reports) for name, rows in report.tables.items()},
        checks=checks,
        findings=findings,
        coverage=None if refusal else coverage(evidence),
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)) + _gaps(evidence) + profiled,
        exit_status=evidence.ending.exit_status if evidence.ending else None,
    )


def _status(evidence: Evidence, refusal: Report | None, checks: Sequence[Check], has_error: bool) -> Status:
    if refusal and refusal.refusal:
        return refusal.refusal
    if evidence.ending and evidence.ending.reason == "interrupted":
        return "interrupted"
    ending, unseen = evidence.ending, _unseen(evidence)
    # Where a script's agent was out of reach or could not write, its launcher still knows how the job ended.
    is_witnessed = ending is not None and ending.is_witnessed
    all_finished = all(r.exit.code == 0 if r.exit else is_witnessed or r.rank in unseen for r in evidence.launched)
    has_failed = has_error or any(check.fails_job for check in checks) or bool(ending and ending.launcher_error)
    return "passed" if all_finished and not has_failed else "failed"


def _merge_checks(reports: Sequence[Report]) -> list[Check]:
    """One entry a name: the worst that any rank has."""
    badness = {True: 0, None: 1, False: 2}
    merged: dict[str, Check] = {}
    for check in (check for report in reports for check in report.checks):
        if check.name not in merged or badness[check.passed] > badness[merged[check.name].passed]:
            merged[check.name] = check
    return list(merged.values())


def _unseen(evidence: Evidence) -> list[int]:
    """A script's ranks that the lab could not reach, though they formed a group with others that it could."""
    if not any(rank.journal.all(Joined) for rank in evidence.ranks):
        return []
    return [rank.rank for rank in evidence.ranks if not (rank.exit or rank.journal.records or rank.has_log)]


def _unseen_check(evidence: Evidence) -> list[Check]:
    unseen = _unseen(evidence)
    return [Check("diagnosis", None, f"nothing was recorded of {ranks_phrase(unseen)}")] if unseen else []


def _gaps(evidence: Evidence) -> list[str]:
    """Say so where no finding is no good news."""
    broken = [rank.rank for rank in evidence.ranks if rank.journal.heartbeat and rank.journal.heartbeat.broken]
    if broken:
        return [
            f"The recorder stopped early on {ranks_phrase(broken)}, so a fault may have been missed. See its output."
        ]
    if len(evidence.ranks) == 1 and evidence.ranks[0].succeeded and not evidence.ranks[0].journal.all(Joining):
        return ["The script never called init_process_group, so no collective was checked."]
    return []
