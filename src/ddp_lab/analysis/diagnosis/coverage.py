"""Which checks the evidence was good for. A rule that had nothing to go on has not passed."""

from collections import Counter

from ddp_lab.analysis.diagnosis.divergence import left_out, why_not_compared
from ddp_lab.analysis.diagnosis.frameworks import NOT_FOLLOWED, framework
from ddp_lab.analysis.diagnosis.straggler import LEAST_STEPS
from ddp_lab.analysis.diagnosis.wait_graph import WaitGraph
from ddp_lab.analysis.diagnosis.waste import DISTINCT_BATCHES, why_not_judged
from ddp_lab.core.phrases import name_some, ranks_phrase
from ddp_lab.core.runs.events import Done, Issue, Screening, StepEnd
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Coverage


def coverage(evidence: Evidence) -> Coverage:
    ranks, graph = evidence.ranks, WaitGraph(evidence)
    steps = [own for rank in ranks if (own := rank.journal.all(StepEnd))]
    alone = "only one rank" if len(ranks) == 1 else None
    untrained = None if steps else "no training step was seen"
    uncompared = alone or untrained or (None if len(steps) > 1 else "only one rank trained")
    has_collectives = sum(bool(rank.journal.all(Issue)) for rank in ranks) > 1
    reductions = (issue for issue in ranks[0].journal.all(Issue) if issue.role == "gradient") if ranks else ()
    is_followed = any(framework(issue.framework).bypassed for issue in reductions)
    is_screened = is_followed or any(rank.journal.all(Screening) for rank in ranks)
    obstacles = {
        "collectives": alone or (None if has_collectives else "none was seen on two ranks"),
        "non_finite": untrained or (None if is_screened else "no loss or gradient was seen"),
        "replicas": uncompared or why_not_compared(graph),
        "duplicate_data": uncompared or _why_no_batches(steps) or why_not_judged(evidence),
        "stragglers": uncompared or _why_no_times(ranks),
        "gradient_sync": alone or (None if is_followed else untrained or NOT_FOLLOWED),
    }
    not_checked = {check: reason for check, reason in obstacles.items() if reason}
    if not obstacles["replicas"] and (names := left_out(graph)):
        not_checked["some_replicas"] = f"{name_some(names)} may be shards"
    if unrecorded := [rank.rank for rank in ranks if not rank.is_recorded]:
        not_checked[ranks_phrase(unrecorded)] = "not recorded in full"
    return Coverage([check for check, reason in obstacles.items() if not reason], not_checked)


def _why_no_batches(steps: list[list[StepEnd]]) -> str | None:
    hashed = [own for own in ([step for step in own if step.input_hash is not None] for own in steps) if own]
    if max(Counter(own[-1].group for own in hashed).values(), default=0) < 2:
        return "no inputs of data-parallel ranks were seen"
    return None if max(map(len, hashed)) >= DISTINCT_BATCHES else "too few steps"


def _why_no_times(ranks: list[RankEvidence]) -> str | None:
    def is_timed(rank: RankEvidence) -> bool:
        arrivals = (done.arrival_ms is not None and "/" not in done.group for done in rank.journal.all(Done))
        return any(step.waited_ms is not None for step in rank.journal.all(StepEnd)) or any(arrivals)

    if sum(len(rank.journal.all(StepEnd)) >= LEAST_STEPS for rank in ranks) < 2:
        return "too few steps"
    return None if sum(map(is_timed, ranks)) > 1 else "the ranks meet in no collective"
