"""From a run folder to its result.json."""

from collections.abc import Sequence

from ddp_lab.analysis.lost_work import with_lost_work
from ddp_lab.diagnosis.rules import diagnose
from ddp_lab.drill import score
from ddp_lab.job import Job
from ddp_lab.phrases import ranks_phrase
from ddp_lab.runs.attempts import earlier_attempts
from ddp_lab.runs.events import Joining
from ddp_lab.runs.evidence import Evidence, read_evidence
from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.git_state import record_git_state
from ddp_lab.runs.records import Check, Report, Result, Status


def conclude(folder: RunFolder) -> Result:
    from ddp_lab.analysis.summary import summarise  # NumPy starts threads, and ranks may yet be forked from here

    record_git_state(folder)
    job, evidence = Job.from_dict(folder.read_job()), read_evidence(folder)
    reports = [rank.report for rank in evidence.ranks if rank.report]
    refusal = next((report for report in reports if report.refusal), None)
    findings = diagnose(evidence)
    has_error = any(finding.severity == "error" for finding in findings)
    checks = _merge_checks(reports)
    env = next((rank.env for rank in evidence.ranks if rank.env), {})

    metrics = summarise([folder.rank(rank) for rank in range(len(evidence.ranks))])
    info: dict[str, object] = {}
    for report in reversed(reports):
        metrics |= report.metrics
        info |= report.info
    launcher_error = evidence.ending.launcher_error if evidence.ending and not has_error else None
    result = Result(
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
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)) + _gaps(evidence),
    )
    attempts = earlier_attempts(folder)
    result = score(result, job, folder, evidence, earlier=[attempt.read_result() for attempt in attempts])
    return with_lost_work(result, folder, attempts) if attempts else result


def _status(evidence: Evidence, refusal: Report | None, checks: Sequence[Check], has_error: bool) -> Status:
    if refusal and refusal.refusal:
        return refusal.refusal
    if evidence.ending and evidence.ending.reason == "interrupted":
        return "interrupted"
    all_finished = all(rank.exit and rank.exit.code == 0 for rank in evidence.launched)
    return "passed" if all_finished and not has_error and all(c.passed is not False for c in checks) else "failed"


def _merge_checks(reports: Sequence[Report]) -> list[Check]:
    """One entry a name: the worst that any rank has."""
    badness = {True: 0, None: 1, False: 2}
    merged: dict[str, Check] = {}
    for check in (check for report in reports for check in report.checks):
        if check.name not in merged or badness[check.passed] > badness[merged[check.name].passed]:
            merged[check.name] = check
    return list(merged.values())


def _gaps(evidence: Evidence) -> list[str]:
    """Say so where no finding is no good news."""
    broken = [rank.rank for rank in evidence.ranks if rank.journal.pulse and rank.journal.pulse.broken]
    if broken:
        return [
            f"The recorder stopped early on {ranks_phrase(broken)}, so a fault may have been missed. Its log says why."
        ]
    if all(rank.succeeded and rank.is_recorded and not rank.journal.all(Joining) for rank in evidence.ranks):
        return ["No rank called init_process_group, so there was nothing to compare between them."]
    return []
