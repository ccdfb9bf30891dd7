"""What goes wrong with the numbers: unused_parameters, non_finite and wrong_gradient."""

from ddp_lab.analysis.diagnosis.wait_graph import is_stage
from ddp_lab.analysis.diagnosis.wording import at_line, fold, singled_out, subject
from ddp_lab.core.phrases import name_some, ranks_phrase
from ddp_lab.core.runs.events import NonFinite, Unreduced
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.records import Finding

_HOPELESS_STEPS = 3  # of a NaN loss in a row, at the end of a job that skipped those updates
_HOPELESS_STEPS_LIVE = 20


def unused_parameters(evidence: Evidence) -> Finding | None:
    records = {rank.rank: found[0] for rank in evidence.ranks if (found := rank.journal.all(Unreduced))}
    if not records:
        return None
    step = min(record.step for record in records.values())
    records = {rank: record for rank, record in records.items() if record.step == step}
    first, ranks = records[min(records)], singled_out(list(records), len(evidence.ranks))

    def names(record: Unreduced) -> str:
        shown = record.names[:6]
        return ", ".join(shown) + (f" and {record.total - len(shown)} more" if record.total > len(shown) else "")

    noun = "the parameter" if first.total == 1 else "the parameters"
    lacking = f"{subject(ranks)} got no gradient" if ranks else "No rank got a gradient"
    sayings = {rank.rank: "no gradient is known to be missing" for rank in evidence.ranks}
    return Finding(
        "unused_parameters",
        "error",
        f"{lacking} for {noun} {names(first)} at step {step}, so a bucket was never reduced.",
        "Use find_unused_parameters=true, freeze them before wrapping the model, or let every batch pass through them."
        if "(replaced" not in first.names[0]
        else "Change the model's layers before wrapping it, or wrap it again.",
        ranks,
        step=step,
        where=first.where,
        evidence=fold(
            sayings | {rank: f"none for {names(record)}{at_line(record.where)}" for rank, record in records.items()}
        ),
    )


def non_finite(evidence: Evidence) -> Finding | None:
    """An overflow whose update was skipped is healthy. It counts if it reached the weights, or never stopped."""
    poisoned = [
        record for rank in evidence.ranks for record in rank.journal.all(NonFinite) if record.source == "weights"
    ]
    onsets = [record.step for record in poisoned]
    onsets += [step for rank in evidence.ranks if (step := _lasting_since(rank, evidence)) is not None]
    if not onsets:
        return _from_check(evidence, "weights_finite", "non_finite", "Lower the learning rate, or use bf16 or fp32.")
    step = min(onsets)
    seen: dict[int, NonFinite] = {}
    for rank in evidence.ranks:
        for record in rank.journal.all(NonFinite):
            if (
                record.step == step
                and record.source != "weights"
                and (poisoned or record.source != "gradient" or rank.crash)
            ):
                seen.setdefault(rank.rank, record)
    # After the step's first all-reduce it is everywhere.
    earliest = min((record.backward for record in seen.values()), default=0)
    sources = {rank: record for rank, record in seen.items() if record.backward == earliest}
    first = sources[min(sources)] if sources else poisoned[0]
    ranks = singled_out(list(sources), len(evidence.ranks))
    sayings = {rank.rank: "finite before the all-reduce" for rank in evidence.ranks if rank.is_recorded}
    sayings |= {rank: f"its {record.source} was not finite{at_line(record.where)}" for rank, record in sources.items()}
    advice = "Inspect that rank's batch at this step; torch.autograd.detect_anomaly() names the operation."
    if not ranks:
        advice = (
            "All ranks met it at once, so look at the update before: the learning rate, the precision, the epsilon."
        )
    what = f"{subject(ranks) if ranks else 'Every rank'} produced NaN or infinity in its {first.source}"
    if ranks and is_stage(evidence.ranks[ranks[0]]):  # what the stages send each other is not read
        what = f"NaN or infinity from one of the stages appeared in the {first.source} of {ranks_phrase(ranks)}"
        advice = "Inspect the pipeline's batch at this step, and then each stage's output."
        ranks, sayings = [], {rank: sayings[rank] for rank in sources}
    return Finding(
        "non_finite",
        "error",
        f"{what} at step {step}"
        + (f", and it reached the weights: {name_some(poisoned[0].names)}." if poisoned else ", and never recovered."),
        advice,
        ranks,
        step=step,
        where=first.where,
        evidence=fold(sayings),
    )


def _lasting_since(rank: RankEvidence, evidence: Evidence) -> int | None:
    """The step from which its loss was never finite again, if that was long ago or the job died of it."""
    records = rank.journal.all(NonFinite)
    if any(r.step == rank.step and r.backward < 0 for r in records) and any(other.crash for other in evidence.ranks):
        return rank.step
    steps = {record.step for record in records if record.source == "loss"}
    if not steps or max(steps) < (rank.step or 0) - 1:
        return None
    since = max(steps)
    while since - 1 in steps:
        since -= 1
    enough = _HOPELESS_STEPS if evidence.ending else _HOPELESS_STEPS_LIVE
    died_of_it = max(steps) == rank.step and any(other.crash for other in evidence.ranks)
    return since if max(steps) - since + 1 >= enough or died_of_it else None


def wrong_gradient(evidence: Evidence) -> Finding | None:
    advice = (
        "Check that nothing changes gradients around their reduction. If loss() depends on the rank or on other "
        "hidden state, one process cannot replay it: use verify=false."
    )
    return _from_check(evidence, "gradient_matches", "wrong_gradient", advice) or _from_check(
        evidence, "gradient_closed_form", "wrong_gradient", advice
    )


def _from_check(evidence: Evidence, name: str, kind: str, advice: str) -> Finding | None:
    check = evidence.failed_check(name)
    return Finding(kind, "error", check.detail, advice, step=check.step) if check else None
