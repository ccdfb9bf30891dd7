"""From folders to groups of runs, each judged against its baseline."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.analysis.compare.groups import (
    Group,
    differing_config,
    differing_environment,
    group_runs,
    label_groups,
    name_code,
    naming_keys,
)
from ddp_lab.analysis.compare.intervals import Change, Verdict, change, paired_change, typical, variation_percent
from ddp_lab.analysis.compare.losses import Curves, LossAgreement, agreement, read_curves
from ddp_lab.analysis.compare.matching import match
from ddp_lab.analysis.compare.order import in_sweep_order
from ddp_lab.analysis.compare.race import MOST_SETTINGS, Race, pairs_among, race
from ddp_lab.analysis.compare.scaling import Scaling, scaling
from ddp_lab.analysis.metrics import (
    DEFAULTS,
    TIME_PER_STEP,
    Metric,
    choose_metrics,
    shared_default,
    shown_beside,
)
from ddp_lab.analysis.runs import Run, named, read_runs
from ddp_lab.core.errors import InvalidInput

DEFAULT_GATE_PERCENT, DEFAULT_LOSS_PERCENT = 5.0, 1.0
# Steps take far longer to read than results. So unless the loss is gated, only so many runs' curves are.
_MOST_CURVES, _MOST_CURVES_A_GROUP = 200, 5


@dataclass(frozen=True)
class Question:
    """The flags of `compare`."""

    folders: Sequence[str | Path]
    baseline: Sequence[str | Path] = ()
    metrics: Sequence[str] = ()
    match: Sequence[str] = ()
    gate: float | None = None
    loss_tolerance: float | None = None

    @property
    def gate_percent(self) -> float:
        return DEFAULT_GATE_PERCENT if self.gate is None else self.gate

    @property
    def loss_percent(self) -> float:
        return DEFAULT_LOSS_PERCENT if self.loss_tolerance is None else self.loss_tolerance


@dataclass(frozen=True)
class Judgement:
    """One metric of one group."""

    metric: Metric
    runs: int
    value: float | None
    variation_percent: float | None
    change: Change | None
    verdict: Verdict


@dataclass(frozen=True)
class Entry:
    group: Group
    baseline: Group | None
    unmatched: str | None  # why it has no baseline, unless it is one
    judgements: list[Judgement]
    loss: LossAgreement | None
    scaling: Scaling | None

    @property
    def is_baseline(self) -> bool:
        return self.baseline is None and self.unmatched is None

    def judgement_of(self, metric: Metric) -> Judgement | None:
        return next((judgement for judgement in self.judgements if judgement.metric == metric), None)


@dataclass(frozen=True)
class Comparison:
    question: Question
    entries: list[Entry]
    metrics: list[Metric]  # those that are judged; of the defaults, each group has its own
    other_metrics: list[str]  # those that are only shown
    keys: list[str]  # of the config, that differ
    naming_keys: list[str]  # those of them that the groups' labels show
    environment: list[str]  # what differs in it
    comparisons: int  # how many intervals hold at once
    unread_curves: int  # groups whose loss was not looked at, to save time
    warnings: list[str]  # of folders that could not be read
    is_one_sweep: bool  # with nothing but its first group for a baseline
    race: Race[Group] | None  # if that sweep ran with repeat=auto

    @property
    def runs(self) -> list[Run]:
        """Each once, even where a folder is compared with itself."""
        return list({run.name: run for entry in self.entries for run in entry.group.runs}.values())


def compare(question: Question, *, read_losses: bool = True) -> Comparison:
    groups, warnings = _read_groups(question)
    known = {name for group in groups for run in group.runs if run.result for name in run.result.metrics}
    named_metrics = choose_metrics(question.metrics, known)
    for metric in named_metrics:
        if metric.better is None and question.gate is not None:
            raise InvalidInput(
                f"--gate cannot tell whether more {metric.name} is better or worse. "
                f"Use --metric {metric.name}:lower or {metric.name}:higher, whichever is better."
            )
    keys = differing_config(groups)
    name_code(groups)
    label_groups(groups, named_by := naming_keys(groups, keys))
    sweeps = {run.sweep for group in groups for run in group.runs}
    is_one_sweep = len(sweeps) == 1 and not (question.baseline or question.match)
    is_race = is_one_sweep and len(groups) <= MOST_SETTINGS and any(group.is_paired for group in groups)
    all_pairs = pairs_among(len(groups)) * max(1, len(named_metrics))
    standing = _race(groups, named_metrics, question.gate_percent, all_pairs) if is_race else None
    candidates = sorted(groups, key=lambda group: group is not standing.baseline) if standing else groups
    # A baseline needs a value. Every job with steps has their time, so no finer unit makes a later group the first.
    needed = [metric.name for metric in named_metrics] or [TIME_PER_STEP, *DEFAULTS]
    matches = match(candidates, question.match, needed)
    baselines = {group: found for group, found in matches.items() if isinstance(found, Group)}
    metrics_of = dict.fromkeys(groups, named_metrics) if named_metrics else _default_metrics(groups, baselines)
    metrics = list(dict.fromkeys(metric for own in metrics_of.values() for metric in own))
    comparisons = sum(
        min(len(group.values(metric.name)), len(baseline.values(metric.name))) > 1
        for group, baseline in baselines.items()
        for metric in metrics_of[group]
    )
    comparisons = all_pairs if is_race else comparisons
    efficiencies = scaling(groups)

    is_gated = question.loss_tolerance is not None
    curves_a_group = None if is_gated else max(1, min(_MOST_CURVES_A_GROUP, _MOST_CURVES // len(groups)))
    alike = [group for group, base in baselines.items() if group.config.get("workload") == base.config.get("workload")]
    with_curves = set(alike if is_gated else alike[: _MOST_CURVES * read_losses])

    @functools.lru_cache(maxsize=2)  # a baseline, and each of its groups in turn
    def curves(group: Group) -> Curves:
        return read_curves(group.passed[:curves_a_group])

    def judge(group: Group, metric: Metric) -> Judgement:
        values, baseline = group.values(metric.name), baselines.get(group)
        moved = _change(baseline, group, metric.name, comparisons) if baseline else None
        verdict: Verdict = "inconclusive" if group in matches else "baseline"
        if moved:
            verdict = moved.verdict(metric.better, question.gate_percent)
        if verdict == "inconclusive" and standing and group in standing.lost_to and metric == standing.metric:
            verdict = "lost"
        return Judgement(metric, len(values), typical(values), variation_percent(values), moved, verdict)

    def entry(group: Group) -> Entry:
        baseline, found = baselines.get(group), matches.get(group)
        loss = None
        if baseline and group in with_curves and curves(baseline):
            loss = agreement(curves(baseline), curves(group), question.loss_percent)
        judgements = [judge(group, metric) for metric in metrics_of[group]]
        unmatched = found if isinstance(found, str) else None
        return Entry(group, baseline, unmatched, judgements, loss, efficiencies.get(group))

    place = {group: index for index, group in enumerate(groups)}
    if question.baseline or question.match:  # each baseline, then what is compared with it
        groups.sort(key=lambda group: (place[baselines.get(group, group)], group in baselines))
    others = [] if question.metrics else shown_beside(metrics, known)
    entries, environment = list(map(entry, groups)), differing_environment(groups, keys)
    unread = len(alike) - len(with_curves)
    return Comparison(
        question,
        entries,
        metrics,
        others,
        keys,
        named_by,
        environment,
        comparisons,
        unread,
        warnings,
        is_one_sweep,
        standing,
    )


def differing_keys(runs: Sequence[Run]) -> list[str]:
    return differing_config(group_runs(runs))


def _change(baseline: Group, group: Group, metric: str, comparisons: int) -> Change | None:
    """The runs of repeat=auto are paired by round. Those of two sweeps have no round in common."""
    if baseline.is_paired or group.is_paired:
        paired = paired_change(baseline.by_round(metric), group.by_round(metric), comparisons)
        if paired or baseline.runs[0].sweep == group.runs[0].sweep:
            return paired
    return change(baseline.values(metric), group.values(metric), comparisons)


def _race(groups: Sequence[Group], named: Sequence[Metric], gate_percent: float, count: int) -> Race[Group] | None:
    measured = [group.metric_names for group in groups if shared_default(group.metric_names)]
    metric = named[0] if named else shared_default(*measured)
    if metric is None or metric.better is None:
        return None
    values = {group: group.by_round(metric.name) for group in groups}
    return race(values, metric, gate_percent, count, [group for group in groups if group.has_failed])


def _default_metrics(groups: Sequence[Group], baselines: Mapping[Group, Group]) -> dict[Group, list[Metric]]:
    """Each pair is judged in the finest unit that both sides count, so a baseline may be in several."""
    measured = filter(None, (shared_default(group.metric_names) for group in groups))
    usual = next(measured, Metric(TIME_PER_STEP, "lower"))
    chosen: dict[Group, dict[Metric, None]] = {group: {} for group in groups}
    for group, baseline in baselines.items():
        ours, theirs = group.metric_names, baseline.metric_names
        metric = shared_default(ours, theirs) or shared_default(theirs) or shared_default(ours) or usual
        chosen[group][metric] = chosen[baseline][metric] = None
    return {group: list(own) or [shared_default(group.metric_names) or usual] for group, own in chosen.items()}


def _read_groups(question: Question) -> tuple[list[Group], list[str]]:
    runs, warnings = read_runs(question.folders)
    if not question.baseline:
        return in_sweep_order(group_runs(runs), runs), warnings
    before, more_warnings = read_runs(question.baseline)
    # `compare outputs --baseline outputs/before` means the rest of outputs. With no rest, it is compared with itself.
    taken = {os.path.realpath(run.folder.path) for run in before}
    runs = [run for run in runs if os.path.realpath(run.folder.path) not in taken] or runs
    both = named([*before, *runs])
    groups = group_runs(both[: len(before)], in_baseline=True) + group_runs(both[len(before) :])
    return groups, list(dict.fromkeys(more_warnings + warnings))
