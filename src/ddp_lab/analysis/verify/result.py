"""The result.json of a verification."""

from dataclasses import replace

from ddp_lab.analysis.verify.verdict import Verdict
from ddp_lab.core.phrases import counted
from ddp_lab.core.runs.records import Check, Result

CHECK = "matches_reference"
NO_VERDICT = 3  # the exit status
_OF_TIMING = ("straggler", "oversubscribed", "stall")  # sketching takes time, so these warnings would mean nothing
_CONDITIONS = "Dropout was off and BatchNorm's statistics were frozen, on both sides."


def with_verdict(job: Result, verdict: Verdict, reference: str) -> Result:
    """`job` is the ordinary result of the run on N ranks, whose errors stand whatever the comparison says."""
    own = [finding for finding in job.findings if finding.severity == "error" or finding.kind not in _OF_TIMING]
    info, metrics = {"reference": reference}, {}
    if verdict.obstacle:
        check = Check(CHECK, None, verdict.obstacle)
    elif verdict.finding:
        check = Check(CHECK, False, f"The first difference is at update {verdict.finding.step}.", verdict.finding.step)
    else:
        check = Check(CHECK, True, f"{counted(verdict.updates, 'update')} compared. {verdict.agreement}")
    if not verdict.obstacle and verdict.gradients:
        compared = verdict.gradients[: verdict.updates + bool(verdict.finding)]
        errors = [each.errors[name] for each in compared for name in (*each.weighty, *each.names)]
        metrics = {"gradient_error": max(errors, default=0.0)}
    has_failed = verdict.finding is not None or job.status == "failed"
    return replace(
        job,
        status="failed" if has_failed else "inconclusive" if verdict.obstacle else "passed",
        metrics=metrics,
        info=info,
        checks=[check, *job.checks],
        findings=[verdict.finding, *own] if verdict.finding else own,
        notes=[_CONDITIONS, *verdict.notes, *job.notes],
    )
