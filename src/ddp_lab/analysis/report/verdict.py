"""The top of the page: the verdict in a sentence, and the findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ddp_lab.analysis.compare import remarks
from ddp_lab.analysis.compare.answer import answer
from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.gate import Decision
from ddp_lab.analysis.metrics import TIME_PER_STEP
from ddp_lab.analysis.report.matrices import Scorecard
from ddp_lab.analysis.runs import Run
from ddp_lab.core.phrases import counted, number
from ddp_lab.core.runs.records import Finding


@dataclass(frozen=True)
class Headline:
    tone: str  # passed, failed or undecided
    title: str
    lines: list[str]


@dataclass
class Card:
    """One finding, and all the runs that have it."""

    finding: Finding
    is_injected: bool
    runs: list[str] = field(default_factory=list)


def headline(comparison: Comparison, decision: Decision | None, scorecards: Sequence[Scorecard]) -> Headline:
    if decision:
        return Headline(decision.outcome, f"Gate {decision.outcome}", remarks.some(decision.reasons))
    runs = comparison.runs
    statuses = Counter(run.status for run in runs)
    judged = [(e.group.label, judgement) for e in comparison.entries if not e.is_baseline for judgement in e.judgements]
    verdicts = Counter(judgement.verdict for _, judgement in judged)
    order = {"worse": 0, "better": 1}
    lines = [
        f"{name} is {judgement.verdict}: {judgement.metric.name} {remarks.describe_change(judgement.change)}."
        for name, judgement in sorted(judged, key=lambda pair: order.get(pair[1].verdict, 2))
        if judgement.change and judgement.verdict in order
    ]
    lines = [*filter(None, [answer(comparison)]), *remarks.some(lines, 5)]
    lines += [f"{card.title}: {card.tally}" for card in scorecards]

    if len(runs) == 1 and not judged:
        return _of_one(runs[0], lines)
    if statuses["failed"]:
        return Headline("failed", f"{statuses['failed']} of {counted(len(runs), 'run')} failed", lines)
    if scorecards and not comparison.comparisons:
        first = max(scorecards, key=lambda card: card.has_failed)
        others = [f"{card.title}: {card.tally}" for card in scorecards if card is not first]
        return Headline("failed" if first.has_failed else "passed", f"{first.title}: {first.tally[:-1]}", others)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    lines += [] if statuses["passed"] == len(runs) else [f"Of {counted(len(runs), 'run')}: {tally}."]
    if not comparison.comparisons:
        lines += remarks.notes(comparison)[:1]
        if statuses["passed"] == len(runs):
            return Headline("passed", f"All {len(runs)} runs passed", lines)
        return Headline("undecided", f"{statuses['passed']} of {len(runs)} runs passed", lines)
    counts = [
        f"{verdicts[word]} {word}" for word in ("worse", "better", "same", "lost", "inconclusive") if verdicts[word]
    ]
    title = f"Against the baseline: {', '.join(counts)}"
    if verdicts["inconclusive"] and not lines:
        lines = remarks.notes(comparison)[:3]
    has_failed = verdicts["worse"] or any(card.has_failed for card in scorecards)
    return Headline("failed" if has_failed else "undecided" if verdicts["inconclusive"] else "passed", title, lines)


def cards(runs: Sequence[Run]) -> list[Card]:
    """Real errors first, each run's root cause before the rest of it, and what a drill injected last."""
    found: dict[object, Card] = {}
    for run in runs:
        is_drill = bool(run.result and run.result.drill and run.status == "passed")
        for finding in _findings(run):
            # A warning's message has the run's own figures in it.
            words = finding.message if finding.severity == "error" else None
            key = (finding.kind, str(finding.ranks), str(finding.cause), words, is_drill)
            found.setdefault(key, Card(finding, is_drill and finding.kind != "oversubscribed")).runs.append(run.name)
    return sorted(found.values(), key=lambda card: (card.is_injected, card.finding.severity != "error"))


def _findings(run: Run) -> Iterator[Finding]:
    """With what else kept it from passing, in the same form."""
    yield from run.findings
    if run.result is None:
        yield Finding("unfinished", "warning", "The run has no result. It still runs, or its supervisor was killed.")
    elif run.status == "failed" and run.result.error:
        yield Finding("failed", "error", str(run.result.error))
    elif run.status == "failed":
        failed = [check for check in run.result.checks if check.fails_job]
        yield from (Finding(str(check.name), "error", str(check.detail)) for check in failed)
    elif run.status != "passed":
        message = str(run.result.error or "The run was stopped before its end.")
        yield Finding(run.status, "warning", message, cause=message)


def _of_one(run: Run, lines: list[str]) -> Headline:
    title = f"{run.status.capitalize()}: {run.config.get('workload')} on {counted(run.config['world_size'], 'rank')}"
    if run.status == "passed" and run.result and TIME_PER_STEP in run.result.metrics:
        title += f", {number(run.result.metrics[TIME_PER_STEP])} ms a step"
    tone = run.status if run.status in ("passed", "failed") else "undecided"
    coverage = [f"The diagnosis {run.result.coverage}."] if run.result and run.result.coverage else []
    return Headline(tone, title, [*lines, *coverage])
