"""What may be said of a job when a journal is missing or torn, and of a failure that no rule explains."""

import signal
from collections.abc import Callable
from dataclasses import replace

from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.analysis.diagnosis.wording import fold
from ddp_lab.core.phrases import ranks_phrase
from ddp_lab.core.runs.events import Process
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Finding, Result

_FROM_ABSENCE = ("rendezvous_failure", "missing_collective", "stall")  # these blame a rank for what it did not do


def lost_journals(evidence: Evidence) -> list[int]:
    """The ranks that ran, and whose journal does not hold all that they did."""
    return [rank.rank for rank in evidence.ranks if not rank.is_recorded and _has_run(rank)]


def despite_gaps(evidence: Evidence, rules: Callable[[Evidence], list[Finding]]) -> list[Finding]:
    """The findings of `rules`, without those that a whole journal might refute."""
    lost = lost_journals(evidence)
    if not lost:
        return rules(evidence)
    doubted = [evidence.ranks[rank] for rank in lost if _may_be_a_victim(evidence.ranks[rank], evidence)]
    excused = {
        rank.rank: replace(rank, exit=replace(end, stopped_at=end.time)) for rank in doubted if (end := rank.exit)
    }
    known = replace(evidence, ranks=[excused.get(rank.rank, rank) for rank in evidence.ranks])
    findings = [finding for finding in rules(known) if not _rests_on_a_gap(finding, known, lost)]
    if has_error(findings):
        return findings
    seen = [sighting.finding for sighting in evidence.sightings if sighting.finding.severity == "error"]
    if seen and _has_failed(evidence):  # while the job ran, the journals may still have been whole
        return [seen[0], *findings]
    failure = unexplained_failure(evidence) if _has_failed(evidence) else None
    return [failure, *findings] if failure else findings


def has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def unexplained_failure(evidence: Evidence, result: Result | None = None) -> Finding | None:
    """For a run without an error among its findings: all that is known of why it failed, if it did."""
    reports = [rank.report for rank in evidence.ranks if rank.report]
    checks = [*(result.checks if result else ()), *(check for report in reports for check in report.checks)]
    reasons = [
        result and result.error,
        evidence.ending and evidence.ending.launcher_error,
        *(report.error for report in reports),
        *(f"the check {check.name} failed: {check.detail}" for check in checks if check.fails_job),
    ]
    details = list(dict.fromkeys(reason for reason in reasons if isinstance(reason, str) and reason))
    has_failed = result.status not in ("passed", "interrupted") if result else details or _has_failed(evidence)
    if not has_failed:
        return None
    exits = {rank.rank: _ended(rank.exit.code) for rank in evidence.launched if rank.exit and rank.died_at is not None}
    crashes = {rank.rank: rank.crash.error.partition("\n")[0][:300] for rank in evidence.launched if rank.crash}
    if details:
        message, advice, cause = f"The run failed: {details.pop(0)}", "", None
    elif lost := lost_journals(evidence):
        message = (
            f"The run failed, and the journal of {ranks_phrase(lost)} is missing or incomplete, so why is not known."
        )
        advice, cause = (
            "Read the end of each rank's output. If a node kept a run folder, give that too.",
            "lost_journal",
        )
    else:
        message, advice, cause = "The run failed, and its journals do not show why.", "Read the ranks' output.", None
    return Finding(
        "unexplained_failure", "error", message, advice, cause=cause, evidence=details + fold(exits | crashes)
    )


def _has_run(rank: RankEvidence) -> bool:
    """One that never started, or died before it could record, has lost nothing: that is what there is to know."""
    journal = rank.journal
    has_lived = rank.exit is not None and rank.died_at is None
    return bool(journal.last(Process) or journal.heartbeat or rank.env or rank.report or has_lived)


def _may_be_a_victim(rank: RankEvidence, evidence: Evidence) -> bool:
    """A rank whose collective fails exits with status 1 or aborts. So may one that is at fault."""
    if rank.exit is None or rank.died_at is None or rank.crash is not None:
        return False
    if rank.exit.code == 1:  # if all others lost their connection, then it was the one that went
        graph = WaitGraph(evidence)
        return not (graph.peer_was_lost and len(graph.victims) == len(evidence.ranks) - 1)
    return rank.exit.code == -signal.SIGABRT


def _rests_on_a_gap(finding: Finding, evidence: Evidence, lost: list[int]) -> bool:
    if finding.kind == "crash" and finding.cause != "scheduler":
        blamed = [evidence.ranks[rank] for rank in finding.ranks] or evidence.ranks
        dead = [rank for rank in blamed if rank.died_at is not None]
        # Ranks that a collective failed are blamed when nobody else can be. Here a lost journal may hold the reason,
        # such as the other size on which gloo aborts a rank.
        waits = WaitGraph(evidence).waits
        aborted = {rank.rank for rank in dead if rank.exit and rank.exit.code == -signal.SIGABRT and rank.rank in waits}
        return bool(dead) and all(rank.rank in aborted or WaitGraph.failed_to_communicate(rank) for rank in dead)
    if finding.kind == "rendezvous_failure" and not finding.ranks and finding.cause is None:
        return all(rank.rank in lost for rank in evidence.ranks if rank.is_joining)  # its Joined may be what is lost
    return finding.kind in _FROM_ABSENCE and any(
        rank in lost and not evidence.ranks[rank].journal.paused for rank in finding.ranks
    )


def _has_failed(evidence: Evidence) -> bool:
    if evidence.ending is not None and evidence.ending.reason != "finished":
        return evidence.ending.reason != "interrupted"
    return any(rank.died_at is not None for rank in evidence.launched)


def _ended(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
