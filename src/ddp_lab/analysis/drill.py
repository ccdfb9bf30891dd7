"""Scores a job with an injected fault: did it fire, and did the diagnosis find it without being told?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ddp_lab.core.job import Job
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Finding, Firing, Result

SURVIVED = "survived"
# Between two ranks these show that something is wrong, and cannot show with which.
_NEED_A_MAJORITY = ("collective_mismatch", "replica_divergence", "duplicate_data")


def score(
    result: Result, job: Job, folder: RunFolder, evidence: Evidence, earlier: Sequence[Result | None] = ()
) -> Result:
    """`earlier` are the results of the attempts before a restart."""
    fault = job.fault.arguments
    if "expect" not in fault or result.status in ("invalid", "unsupported", "interrupted"):
        return result
    rank, expected = int(fault["rank"]), str(fault["expect"])
    struck = next((attempt for attempt in earlier if attempt and attempt.drill and attempt.drill["fired"]), None)
    if struck and struck.drill and expected != SURVIVED:  # it was diagnosed then, and the job must now have recovered
        result = replace(result, drill=struck.drill)
        return result if struck.drill["caught"] else replace(result, status="failed", error=struck.error)
    firing = folder.rank(rank).read(Firing)
    finding = _verdict(result.findings, expected)
    name = _case_name(job)
    drill: dict[str, Any] = {"caught": False, "seconds_to_verdict": None, "fault": name, "expected": expected}
    drill |= {"fired": firing is not None, "found": finding and finding.kind, "right_rank": None}
    if firing is None:
        error = "\n".join(filter(None, [f"fault={job.fault.name} never fired on rank {rank}.", result.error]))
        return replace(result, status="failed", error=error, drill=drill)
    if expected == SURVIVED:
        return replace(result, drill=drill | {"caught": result.status == "passed"})

    if finding is not None:
        drill["right_rank"] = _blames(finding, rank, job.world_size)
        drill["caught"] = (
            drill["right_rank"] and finding.kind == expected and fault.get("expect_cause") in (None, finding.cause)
        )
        seen = [
            s.time for s in evidence.sightings if (s.finding.kind, s.finding.ranks) == (finding.kind, finding.ranks)
        ]
        seen += [evidence.ending.time] if evidence.ending else []
        if drill["caught"] and seen:
            drill["seconds_to_verdict"] = round(min(seen) - firing.time, 2)
    if drill["caught"]:
        return replace(result, status="passed", drill=drill)
    error = f"fault={job.fault.name} fired on rank {rank}, but the diagnosis did not find {expected} there."
    return replace(result, status="failed", error=error, drill=drill)


def _case_name(job: Job) -> str:
    """A fault with stages is drilled many times in one sweep, and the scorecard must tell those apart."""
    fault = job.fault.arguments
    if "stage" not in fault:
        return job.fault.name
    return f"{job.fault.name} ({fault['stage']}, rank {fault['rank']} of {job.world_size})"


def _verdict(findings: Sequence[Finding], expected: str) -> Finding | None:
    """The root cause. Warnings have none, so among those it is the expected one."""
    errors = [finding for finding in findings if finding.severity == "error"]
    return next(iter(errors or [finding for finding in findings if finding.kind == expected]), None)


def _blames(finding: Finding, rank: int, world_size: int) -> bool:
    if not finding.ranks:
        return world_size == 2 and finding.kind in _NEED_A_MAJORITY
    # Two ranks share a batch, and a rank of a hybrid mesh may have only one replica.
    is_pair = finding.kind in ("duplicate_data", "replica_divergence") and len(finding.ranks) == 2
    return finding.ranks == [rank] or (is_pair and rank in finding.ranks)
