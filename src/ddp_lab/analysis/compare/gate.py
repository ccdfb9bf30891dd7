"""The regression gate: pass only what is ruled out, fail only what is shown, and otherwise say what is missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ddp_lab.analysis.compare.comparison import Comparison, Entry, Judgement
from ddp_lab.analysis.compare.remarks import (
    ADVISED_REPEATS,
    advise_repeats,
    describe_change,
    describe_parting,
    why_no_interval,
)
from ddp_lab.core.phrases import counted, name_some

Outcome = Literal["passed", "failed", "undecided"]
_EXIT_STATUS = {"passed": 0, "failed": 1, "undecided": 3}


@dataclass(frozen=True)
class Reason:
    outcome: Outcome
    text: str
    more_repeats: int | None = None  # a side


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reasons: list[str]
    more_repeats: int | None  # a side; None if repeats would not decide it

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.outcome]


def decide(comparison: Comparison) -> Decision | None:
    """None if no gate was asked for."""
    question = comparison.question
    if question.gate is None and question.loss_tolerance is None:
        return None
    objections = list(_objections(comparison))
    if failures := [reason.text for reason in objections if reason.outcome == "failed"]:
        return Decision("failed", failures, None)
    if objections:
        more = [reason.more_repeats or 0 for reason in objections]
        return Decision("undecided", [reason.text for reason in objections], max(more) if all(more) else None)
    pairs = [(entry.group.label, entry.baseline.label) for entry in comparison.entries if entry.baseline]
    ours, theirs = (name_some(list(dict.fromkeys(side)), 3) for side in zip(*pairs, strict=True))
    reasons = []
    if question.gate is not None:
        names = " or ".join(metric.name for metric in comparison.metrics)
        reasons.append(f"A regression of {names} beyond {question.gate:g}% is ruled out in {ours}, against {theirs}.")
    if question.loss_tolerance is not None:
        reasons.append(f"The loss curves agree within {question.loss_tolerance:g}%.")
    return Decision("passed", reasons, None)


def _objections(comparison: Comparison) -> Iterator[Reason]:
    question = comparison.question
    if failed := [run.name for run in comparison.runs if run.status == "failed"]:
        yield Reason("failed", f"{counted(len(failed), 'run')} failed: {name_some(failed)}.")
    judged = [entry for entry in comparison.entries if not entry.is_baseline]
    if not judged:
        yield Reason("undecided", "All runs are of one group, so there is nothing to compare. Add --baseline DIR.")
    for entry in judged:
        if entry.unmatched:
            yield Reason("undecided", f"{entry.group.label}: {entry.unmatched}")
            continue
        if question.gate is not None:
            yield from filter(None, (_of_metric(entry, judgement, question.gate) for judgement in entry.judgements))
        if question.loss_tolerance is not None and entry.loss is None:
            yield Reason("undecided", f"{entry.group.label}: it or its baseline has no loss to compare.")
        elif question.loss_tolerance is not None and entry.loss and not entry.loss.agrees:
            yield Reason("failed", f"{entry.group.label}: {describe_parting(entry.loss)}")


def _of_metric(entry: Entry, judgement: Judgement, gate_percent: float) -> Reason | None:
    label, moved, better = entry.group.label, judgement.change, judgement.metric.better
    assert better is not None
    if moved is None or moved.interval is None:
        more = max(1, ADVISED_REPEATS - min(moved.counts)) if moved else None
        return Reason("undecided", f"{label}: {why_no_interval(entry, judgement)}", more)
    regressed = moved.regressed(better, gate_percent)
    if regressed is False:
        return None
    text = f"{label}: {judgement.metric.name} {describe_change(moved)}"
    if regressed:
        return Reason("failed", f"{text}, which is a regression beyond {gate_percent:g}%.")
    needed = moved.repeats_to_exclude(gate_percent if better == "lower" else -gate_percent)
    text += (
        f", so a regression beyond {gate_percent:g}% is neither shown nor ruled out. {advise_repeats(moved, needed)}"
    )
    return Reason("undecided", text, needed - min(moved.counts) if needed else None)
