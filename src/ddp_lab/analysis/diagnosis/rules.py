"""Runs the rules, and keeps the causes apart from what merely followed from them.

The findings come in this order: the first fault that spoiled the numbers, what ended or halted the job, and warnings.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from ddp_lab.analysis.diagnosis import cluster, deadlock, deaths, gaps, gradients, hangs, mismatch, waste
from ddp_lab.analysis.diagnosis.divergence import replica_divergence
from ddp_lab.analysis.diagnosis.environment import environment_mismatch
from ddp_lab.analysis.diagnosis.mismatch import Pairing
from ddp_lab.analysis.diagnosis.straggler import straggler
from ddp_lab.analysis.diagnosis.unplaced import unplaced
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.core.runs.events import StepEnd
from ddp_lab.core.runs.evidence import Evidence
from ddp_lab.core.runs.records import Finding

# After one of these the numbers mean nothing, so a later one is its consequence. Of two at one step, the
# first here is the cause.
_SILENT = ("unused_parameters", "collective_mismatch", "non_finite", "replica_divergence", "wrong_gradient")
_DEADLOCKS = ("rendezvous_failure", "missing_collective", "collective_mismatch")

# Why a job cannot go on. "dead": a rank died, never started or refused the job. "deadlock": one is proved.
Fatality = Literal["dead", "deadlock"]


def diagnose(evidence: Evidence) -> list[Finding]:
    """The findings, the root cause first."""
    return gaps.despite_gaps(evidence, lambda known: assess(known)[0])


def assess(evidence: Evidence) -> tuple[list[Finding], Fatality | None]:
    """The findings, and why the job can no longer go on, if it cannot. A deadlock wins over a dead rank."""
    if any(rank.report and rank.report.refusal for rank in evidence.ranks):
        return [], "dead"
    graph = WaitGraph(evidence)
    pairing = mismatch.first_mismatch(graph)
    silent, proved = _silent(graph, pairing), hangs.proved(graph)
    absence = cluster.never_started(evidence) or cluster.no_group(evidence)
    fatal = cluster.ended_by_scheduler(evidence) or absence or _from_inside(graph, silent, proved, pairing)
    findings = [silent, fatal, *_warnings(graph, pairing)]

    fatality: Fatality | None = None
    if proved or (pairing and deadlock.after_mismatch(graph, pairing)):
        fatality = "deadlock"
    elif absence or any(rank.died_at is not None for rank in evidence.launched):
        fatality = "dead"
    return [_with_hosts(evidence, finding) for finding in findings if finding], fatality


def _silent(graph: WaitGraph, pairing: Pairing | None) -> Finding | None:
    evidence = graph.evidence
    candidates = [
        gradients.unused_parameters(evidence),
        mismatch.paired_across_steps(graph),
        mismatch.paired_wrongly(graph, pairing),
        gradients.non_finite(evidence),
        replica_divergence(graph),
    ]
    first = min(_with_older(evidence, candidates, _SILENT), key=_onset, default=None)
    return first or gradients.wrong_gradient(evidence)


def _from_inside(
    graph: WaitGraph, silent: Finding | None, proved: Finding | None, pairing: Pairing | None
) -> Finding | None:
    """What the ranks did that ended or halted the job, unless the silent finding has said it already."""
    if silent and silent.kind == "unused_parameters":  # that rank raises in its next forward, and the others wait
        return None
    crash = deaths.crash(graph, aborts_explained=pairing is not None)
    if crash or pairing:
        return crash
    if error := unplaced(graph.evidence):
        return error
    hang = proved or hangs.unproved(graph) or (None if silent else _stopped_over(graph.evidence))
    if hang and silent and silent.kind == "collective_mismatch" and hang.kind in _DEADLOCKS:
        return None
    return hang or deaths.first_death(graph, graph.victims) or deaths.spawner_crash(graph)


def _warnings(graph: WaitGraph, pairing: Pairing | None) -> list[Finding | None]:
    evidence = graph.evidence
    wasted = [waste.duplicate_data(evidence), waste.redundant_sync(evidence)]
    return [
        None if pairing else mismatch.harmless_race(graph),
        *environment_mismatch(evidence),
        *_with_older(evidence, wasted, ("duplicate_data", "redundant_sync")),
        straggler(evidence),
        waste.oversubscribed(evidence),
    ]


def _stopped_over(evidence: Evidence) -> Finding | None:
    """The deadlock for which the job was stopped. A rank that handles the signal overwrites its last heartbeat."""
    if not any(rank.exit and rank.exit.stopped_at is not None for rank in evidence.launched):
        return None
    seen = (sighting.finding for sighting in evidence.sightings if sighting.finding.severity == "error")
    return next((finding for finding in seen if finding.kind in _DEADLOCKS), None)


def _onset(finding: Finding) -> tuple[float, int]:
    return math.inf if finding.step is None else finding.step, _SILENT.index(finding.kind)


def _with_older(evidence: Evidence, current: Iterable[Finding | None], kinds: tuple[str, ...]) -> list[Finding]:
    """In a long job the evidence for an early finding is gone, so what was seen at the time stands in."""
    found = [finding for finding in current if finding]
    cut = [steps[0].step for rank in evidence.ranks if not rank.journal.whole and (steps := rank.journal.all(StepEnd))]
    older: dict[str, Finding] = {}
    for finding in (sighting.finding for sighting in evidence.sightings):
        has_healed = finding.kind == "replica_divergence" and finding.kind not in {other.kind for other in found}
        is_gone = finding.step is not None and finding.step <= max(cut, default=-1)
        if finding.kind in kinds and is_gone and not has_healed:
            older.setdefault(finding.kind, finding)
    return [*older.values(), *(finding for finding in found if finding.kind not in older)]


def _with_hosts(evidence: Evidence, finding: Finding) -> Finding:
    hosts = {evidence.ranks[rank].host for rank in finding.ranks if rank < len(evidence.ranks)}
    return replace(finding, hosts=finding.hosts or sorted(filter(None, hosts)))
