"""What a comparison says in words: what went wrong, what cannot be decided, and what to do about it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ddp_lab.analysis.compare.comparison import Comparison, Entry, Judgement
from ddp_lab.analysis.compare.groups import changed_code, newer_keys
from ddp_lab.analysis.compare.intervals import ERROR_RATE, Change, PairedChange, typical
from ddp_lab.analysis.compare.losses import LossAgreement
from ddp_lab.analysis.metrics import COSTS, DEFAULTS
from ddp_lab.analysis.runs import Run
from ddp_lab.core.phrases import counted, name_some, number

ADVISED_REPEATS = 5
_SAME_BATCH = 0.01  # its size is a mean over the steps, of which an epoch's last may be short
_BOUNDLESS_PERCENT = 10_000  # an interval that reaches beyond this says nothing there
_MOST_LINES = 8  # of one kind; the table and the JSON have the rest


def signed(percent: float) -> str:
    return f"{round(percent, 1) + 0.0:+,.1f}%"


def span(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{signed(low)} or more" if low < _BOUNDLESS_PERCENT < high else f"{signed(low)} to {signed(high)}"


def describe_change(moved: Change) -> str:
    text = f"{'rose' if moved.percent >= 0 else 'fell'} by {abs(moved.percent):,.1f}%"
    return f"{text} ({span(moved.interval)})" if moved.interval else text


def describe_parting(loss: LossAgreement) -> str:
    ours, theirs = (
        number(value) if value is not None and math.isfinite(value) else "NaN"
        for value in (loss.loss, loss.baseline_loss)
    )
    return f"the loss curve parts from the baseline's at step {loss.parts_at_step}, with {ours} against {theirs}."


def advise_repeats(moved: Change, needed: int | None) -> str:
    if needed is None:
        return "For how much the runs vary, the change is too near the gate for repeats to decide it."
    return f"About {counted(needed - min(moved.counts), 'more repeat')} a side should decide it ({needed} in all)."


def why_no_interval(entry: Entry, judgement: Judgement) -> str:
    name = judgement.metric.name
    if isinstance(judgement.change, PairedChange):
        return f"{counted(judgement.change.counts[0], 'round')} cannot give an interval. It takes five or more."
    if judgement.change:
        single = "one run" if judgement.runs == 1 else "the baseline's one run"
        return (
            f"{single} cannot show how much runs vary. For a verdict, run about {ADVISED_REPEATS} repeats a side: "
            f"add repeat={','.join(map(str, range(ADVISED_REPEATS)))} -m."
        )
    if not judgement.runs:
        own = next((other for other in DEFAULTS if entry.group.values(other)), None) if name in DEFAULTS else None
        return f"no run passed with a value of {name}." + (f" Compare these apart, by {own}." if own else "")
    if entry.baseline and entry.baseline.values(name):
        if entry.group.is_paired and entry.group.by_round(name).keys().isdisjoint(entry.baseline.by_round(name)):
            return "it has run in no round together with the baseline."
        return f"the baseline's {name} is 0, so a change has no percentage."
    return f"no run of its baseline passed with a value of {name}."


def trouble(run: Run) -> str | None:
    """A run's root cause in one line."""
    reasons = [f"{finding.kind}: {finding.message}" for finding in run.findings[:1]]
    if run.result is None:
        step = run.folder.rank(0).last_step()
        reached = "before its first step" if step is None else f"after step {step}"
        reasons.append(f"unfinished: no result {reached}. It still runs, or its supervisor was killed.")
    else:
        failed = [f"{check.name}: {check.detail}" for check in run.result.checks if check.fails_job]
        has_error = any(finding.severity == "error" for finding in run.findings)
        reasons = [str(run.result.error or ""), *(reasons + failed if has_error else failed + reasons)]
        reasons += [run.status] if run.status != "passed" else []
    return next((reason.strip().splitlines()[0] for reason in reasons if reason.strip()), None)


def troubles(comparison: Comparison) -> list[str]:
    """Those of runs that did not pass come first."""
    runs = sorted(comparison.runs, key=lambda run: run.status == "passed")
    return _merged(((run.name, text) for run in runs if (text := trouble(run))), most=4 * _MOST_LINES, names=8)


def loss_remarks(comparison: Comparison) -> list[str]:
    losses = [(entry.group.label, entry.loss) for entry in comparison.entries if entry.loss]
    remarks = _merged((label, describe_parting(loss)) for label, loss in losses if not loss.agrees)
    if agreeing := [loss for _, loss in losses if loss.agrees]:
        largest, steps = max(loss.largest_percent for loss in agreeing), min(loss.steps for loss in agreeing)
        how = f"they differ by at most {largest:.2g}%" if largest else "they are identical"
        if largest > comparison.question.loss_percent:
            how += ", as the baseline's own repeats may"
        remarks.append(f"The {'other ' if remarks else ''}loss curves agree over {counted(steps, 'step')}: {how}.")
    if remarks and comparison.unread_curves:
        remarks.append(
            f"The curves of {comparison.unread_curves} more groups were not read. --loss-tolerance reads all."
        )
    return remarks


def cautions(comparison: Comparison) -> list[str]:
    """What weakens the evidence."""
    gate, found = comparison.question.gate_percent, []
    doubted = {
        (group, judgement.metric)
        for entry in comparison.entries
        for judgement in entry.judgements
        if judgement.change and judgement.change.interval and _is_open(judgement, gate)
        for group in (entry.group, entry.baseline)
    }
    for entry in comparison.entries:
        group = entry.group
        for judgement in entry.judgements:
            if (group, judgement.metric) in doubted and (variation := judgement.variation_percent or 0) > gate:
                text = (
                    f"{judgement.metric.name} varies by {variation:.1f}% between runs, too much to decide on "
                    f"{gate:g}% with few repeats. Use a quieter machine or more steps."
                )
                found.append((group.label, text))
            if 0 < judgement.runs < len(group.passed):
                share = f"{judgement.runs} of the {len(group.passed)} runs that passed"
                found.append((group.label, f"{judgement.metric.name} comes from only {share}."))
        if mixed := [name for name, values in group.surroundings.items() if len(values) > 1]:
            found.append((group.label, f"these runs are averaged together, but differ in {name_some(mixed)}."))
        if not comparison.question.metrics and any(group.values("compiling_steps")):
            text = "measured steps compiled, and that time counts. If they compile only once, raise warmup_steps."
            found.append((group.label, text))
        measured = [tuple(run.result.metrics.items()) for run in group.passed if run.result and run.result.metrics]
        if len(set(measured)) < len(measured):
            found.append((group.label, "some runs have the very same figures. A copy of a run is no new evidence."))
    return _merged(found)


def notes(comparison: Comparison, *, advice: bool = True) -> list[str]:
    """`advice` says how to get a verdict, which a gate does itself."""
    groups, question = [entry.group for entry in comparison.entries], comparison.question
    found = _merged(_advice(comparison)) if advice else []
    known = list({name: None for group in groups for run in group.passed if run.result for name in run.result.metrics})
    if known and not question.metrics and comparison.metrics[0].name not in known:
        found = [f"These runs have no step time. Compare another metric with --metric: {name_some(known, 8)}."]
    if not question.baseline and any(len(g.sources) > 1 and len(g.runs) > len(g.sources) for g in groups):
        found.append("Runs of one config from several folders count as repeats. To compare folders, use --baseline.")
    if not (question.baseline or question.match) and len({g.config.get("workload") for g in groups if g.passed}) > 1:
        found.append("All workloads are compared with the first. To judge each by itself, use --match workload.")
    found += _merged(_unequal_work(comparison)) + _merged(_edits(comparison))
    used = {entry.baseline for entry in comparison.entries}
    if unused := [group.label for group in groups if group.in_baseline and group not in used]:
        found.append(f"Nothing was compared with {name_some(unused)}.")
    if newer := newer_keys(groups):
        found.append(f"Set aside, since only some runs have these keys: {name_some(newer)}.")
    return found


def method(comparison: Comparison) -> str | None:
    if not comparison.comparisons:
        return None
    together = f", for the {comparison.comparisons} comparisons together" if comparison.comparisons > 1 else ""
    together += ", after every round" if comparison.race else ""
    return (
        f"Intervals have {1 - ERROR_RATE:.0%} confidence{together}. "
        f"Same means within {comparison.question.gate_percent:g}%."
    )


def some(lines: list[str], most: int = _MOST_LINES) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"... and {len(lines) - most + 1} more like these."]


def _is_open(judgement: Judgement, gate: float) -> bool:
    moved, better = judgement.change, judgement.metric.better
    if isinstance(moved, PairedChange):  # the runs' variation includes a drift that the pairs do not
        return False
    return judgement.verdict == "inconclusive" or bool(moved and better and moved.regressed(better, gate) is None)


def _unequal_work(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """A larger batch may take less time a sample, and yet need more samples to reach the same loss."""
    for entry in comparison.entries:
        if entry.baseline is None:
            continue
        ours, theirs = (typical(group.values("global_batch_samples")) for group in (entry.group, entry.baseline))
        if ours and theirs and not math.isclose(ours, theirs, rel_tol=_SAME_BATCH):
            sizes = f"{round(ours):,} samples against the baseline's {round(theirs):,}"
            yield entry.group.label, f"the global batch differs, with {sizes}, so a step is not the same work."
        judged = entry.judgements[0]
        if not comparison.question.metrics and judged.change and judged.metric.name in COSTS:
            counted_by_one = entry.group.metric_names ^ entry.baseline.metric_names
            if finer := [name for name in COSTS[: COSTS.index(judged.metric.name)] if name in counted_by_one]:
                yield entry.group.label, f"judged by {judged.metric.name}, since only one side has {finer[0]}."


def _edits(comparison: Comparison) -> Iterator[tuple[str, str]]:
    for entry in comparison.entries:
        if entry.baseline and (names := changed_code(entry.group, entry.baseline)):
            yield entry.group.label, f"the code differs from the baseline's in {name_some(names)}."


def _advice(comparison: Comparison) -> Iterator[tuple[str, str]]:
    gate = comparison.question.gate_percent
    for entry in comparison.entries:
        if entry.unmatched:
            yield entry.group.label, entry.unmatched
        if comparison.race and (winner := comparison.race.lost_to.get(entry.group)):
            if any(judgement.verdict == "lost" for judgement in entry.judgements):
                yield entry.group.label, f"it lost to {winner.label}, and dropped out."
            continue
        for judgement in entry.judgements if entry.baseline and entry.group.passed else ():
            moved, name = judgement.change, judgement.metric.name
            if judgement.verdict != "inconclusive":
                continue
            if moved is None or moved.interval is None:
                yield entry.group.label, why_no_interval(entry, judgement)
            elif judgement.metric.better is None and abs(moved.percent) > gate:
                yield entry.group.label, f"say which way is better with --metric {name}:lower or {name}:higher."
            else:
                edge = 0.0 if abs(moved.percent) > gate else math.copysign(gate, moved.percent)
                advice = advise_repeats(moved, moved.repeats_to_exclude(edge))
                yield entry.group.label, f"{name} is inconclusive. {advice}"


def _merged(remarks: Iterable[tuple[str, str]], most: int = _MOST_LINES, names: int = 3) -> list[str]:
    """One line for all who have the same said of them."""
    subjects = defaultdict(list)
    for subject, text in remarks:
        subjects[text].append(subject)
    return some([f"{name_some(found, names)}: {text}" for text, found in subjects.items()], most)
