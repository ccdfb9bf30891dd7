"""A comparison's answer in one sentence: which setting to use, by how much, and how sure that is."""

from collections.abc import Sequence

from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.groups import Group, changed_midway
from ddp_lab.analysis.compare.intervals import ERROR_RATE, Change
from ddp_lab.analysis.compare.race import Race
from ddp_lab.analysis.compare.remarks import span
from ddp_lab.analysis.metrics import DEFAULTS, TIME_PER_SAMPLE, TIME_PER_STEP, TIME_PER_TOKEN, Metric
from ddp_lab.core.phrases import counted, name_some

_COSTS = {TIME_PER_TOKEN: "time per token", TIME_PER_SAMPLE: "time per sample", TIME_PER_STEP: "time per step"}
_MOST_TELLING_PERCENT = 25  # an interval around 0 that reaches further says nothing
_MOST_OPEN_PAIRS = 2  # in one sentence
_SURE = f"{1 - ERROR_RATE:.0%}"


def answer(comparison: Comparison) -> str | None:
    """For a sweep with repeat=auto, or one without repeats."""
    groups, race = [entry.group for entry in comparison.entries], comparison.race
    if not (comparison.is_one_sweep and any(group.is_paired for group in groups)):
        return _of_single_runs(comparison)
    if changed := changed_midway(groups):
        return f"Undecided: {name_some(changed)} changed during the sweep. Start a new sweep."
    dropped = _dropped(comparison)
    if race and len(race.contenders) + len(race.lost_to) > 1:
        return "; ".join([*_standing(comparison, race), *dropped]) + "."
    left = f", which leaves only {race.leader.label}" if race else ""
    return f"No verdict: {'; '.join(dropped)}{left}." if dropped else None


def _dropped(comparison: Comparison) -> list[str]:
    """Which settings cannot be judged, and why."""
    groups, is_named = [entry.group for entry in comparison.entries], bool(comparison.question.metrics)
    needed = [comparison.metrics[0].name] if is_named else DEFAULTS
    failed = [group.label for group in groups if group.has_failed]
    empty = [g.label for g in groups if g.passed and not g.has_failed and g.metric_names.isdisjoint(needed)]
    reasons = {"failed": failed, f"measured no {needed[0] if is_named else 'step'}": empty}
    return [f"{name_some(labels, 3)} {reason}" for reason, labels in reasons.items() if labels]


def _standing(comparison: Comparison, race: Race[Group]) -> list[str]:
    """The clauses on those that can be judged."""
    metric, baseline, rounds = race.metric, race.baseline, counted(race.rounds, "round")
    if race.open_pairs:
        clauses = [_open_pair(race, *pair) for pair in race.open_pairs[:_MOST_OPEN_PAIRS]]
        if more := race.open_pairs[_MOST_OPEN_PAIRS:]:
            clauses.append(f"{counted(len(more), 'more pair')} open")
        if winner := race.lost_to.get(baseline):  # that much is decided, so it comes first
            lead = _between(race, baseline, race.leader)
            if lead and lead.verdict(metric.better, 0) == "better":
                clauses.insert(0, f"{race.leader.label} leads, with {_gain(race, lead, baseline)}")
            else:
                clauses.insert(0, f"{baseline.label} has lost to {winner.label}")
        way_on = "for more, raise steps, repeat_max_rounds or repeat_max_s"
        return [f"Undecided after {rounds}: {'; '.join(clauses)}", way_on]
    best = baseline if baseline in race.contenders else race.leader
    beaten = [(other, moved) for other in race.lost_to if (moved := _between(race, other, best))]
    shown = [(other, moved) for other, moved in beaten if moved.verdict(metric.better, 0) == "better"]
    if not shown:
        return [f"{_same(race, race.contenders)} ({_SURE} confidence, {rounds})"]
    # It is held against the baseline, and the baseline against the nearest of those that it beat.
    other, moved = min(shown, key=lambda pair: (pair[0] is not baseline, abs(pair[1].difference)))
    clauses = [f"Use {best.label}: {_gain(race, moved, other, rounds)}"]
    if len(race.contenders) > 1:
        clauses.append(_same(race, race.contenders))
    if any(entry.group is best and entry.loss and not entry.loss.agrees for entry in comparison.entries):
        clauses.append("but its loss curve parts from the baseline's")
    return clauses


def _gain(race: Race[Group], moved: Change, over: Group, *more: str) -> str:
    assert moved.interval is not None
    least, most = sorted(map(abs, moved.interval))
    how_sure = ", ".join([f"{_SURE} interval {least:.1f}% to {most:.1f}%", *more])
    return f"{_difference(moved, race.metric)} than {over.label} ({how_sure})"


def _open_pair(race: Race[Group], one: Group, other: Group) -> str:
    untold = f"{one.label} and {other.label} cannot be told apart yet"
    if not (moved := race.changes.get((one, other))) or not (ends := moved.interval):
        return untold
    if ends[0] > 0 or ends[1] < 0:
        return f"{other.label} has {_difference(moved, race.metric)} than {one.label} ({span(ends)})"
    return f"{untold} ({span(ends)})" if max(map(abs, ends)) <= _MOST_TELLING_PERCENT else untold


def still_open(race: Race[Group]) -> str:
    """For the line after each round."""

    def described(one: Group, other: Group) -> str:
        moved = race.changes.get((one, other))
        change = f" {moved.percent:+.1f}%" if moved else ""
        ends = f" ({span(moved.interval)})" if moved and moved.interval else ""
        against = "" if one is race.baseline else f" against {one.label}"
        return f"{other.label}{change}{ends}{against}"

    return name_some([described(*pair) for pair in race.open_pairs], 2)


def _between(race: Race[Group], before: Group, after: Group) -> Change | None:
    if (before, after) in race.changes:
        return race.changes[before, after]
    backwards = race.changes.get((after, before))
    return backwards and backwards.turned_round()


def _same(race: Race[Group], groups: Sequence[Group]) -> str:
    ends = [moved.interval for pair, moved in race.changes.items() if set(pair) <= set(groups)]
    labels = [group.label for group in groups]
    names = " and ".join(labels) if len(labels) == 2 else name_some(labels, 3)
    widest = max((abs(end) for interval in ends for end in interval or ()), default=0.0)
    return f"{names} are the same within {widest + 0.05:.1f}%"  # rounded up


def _difference(moved: Change, metric: Metric) -> str:
    words = ("more", "less") if metric.name in _COSTS else ("higher", "lower")
    return f"{abs(moved.percent):.1f}% {words[moved.percent < 0]} {_COSTS.get(metric.name, metric.name)}"


def _of_single_runs(comparison: Comparison) -> str | None:
    metric = comparison.metrics[0]
    judged = [(entry, found.change) for entry in comparison.entries if (found := entry.judgement_of(metric))]
    changes = [(entry, moved) for entry, moved in judged if moved]
    if not (comparison.is_one_sweep and changes and metric.better) or any(m.counts != (1, 1) for _, m in changes):
        return None
    entry, moved = (min if metric.better == "lower" else max)(changes, key=lambda pair: pair[1].percent)
    assert entry.baseline is not None
    return (
        f"In one run each, {entry.group.label} had {_difference(moved, metric)} than {entry.baseline.label}. "
        "That may be chance: for a verdict, add repeat=auto."
    )
