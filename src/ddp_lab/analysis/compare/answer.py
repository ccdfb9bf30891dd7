"""A comparison's answer in one sentence: which setting to use, by how much, and how sure that is."""

import math
from collections.abc import Collection

from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.intervals import ERROR_RATE, Change
from ddp_lab.analysis.compare.race import Race
from ddp_lab.analysis.compare.remarks import span
from ddp_lab.analysis.metrics import TIME_PER_SAMPLE, TIME_PER_STEP, TIME_PER_TOKEN, Metric
from ddp_lab.core.phrases import counted, name_some

_COSTS = {TIME_PER_TOKEN: "time per token", TIME_PER_SAMPLE: "time per sample", TIME_PER_STEP: "time per step"}
_MOST_SAME_PERCENT = 25
_SURE = f"{1 - ERROR_RATE:.0%}"


def answer(comparison: Comparison) -> str | None:
    """For a sweep with repeat=auto, or one without repeats."""
    if (race := comparison.race) is None:
        return _of_single_runs(comparison)
    metric, baseline, rounds = race.metric, race.baseline, counted(race.rounds, "round")
    best = baseline if baseline in race.contenders else race.leader
    beaten = [(other, moved) for other in race.lost_to if (moved := _between(race, other, best))]
    shown = [(other, moved) for other, moved in beaten if moved.verdict(metric.better, 0) == "better"]
    if race.open_pairs and baseline not in dict(shown):
        way_on = "for more, raise steps, repeat_max_rounds or repeat_max_s"
        return f"Undecided after {rounds}: {_same(race, race.running)}; {way_on}."
    if not shown:
        return f"{_same(race, race.contenders)} ({_SURE} confidence, {rounds})."
    # It is held against the baseline, and the baseline against the nearest of those that it beat.
    other, moved = min(shown, key=lambda pair: (pair[0] is not baseline, abs(pair[1].difference)))
    assert moved.interval is not None
    least, most = sorted(map(abs, moved.interval))
    text = (
        f"Use {best.label}: {_difference(moved, metric)} than {other.label} "
        f"({_SURE} interval {least:.1f}% to {most:.1f}%, {rounds})"
    )
    if len(race.contenders) > 1:
        text += f"; {_same(race, race.contenders)}"
    if any(entry.group is best and entry.loss and not entry.loss.agrees for entry in comparison.entries):
        text += "; but its loss curve parts from the baseline's"
    return f"{text}."


def still_open(race: Race[Group]) -> str:
    """For the line after each round."""

    def described(one: Group, other: Group) -> str:
        moved = race.changes[one, other]
        ends = f" ({span(moved.interval)})" if moved.interval else ""
        against = "" if one is race.baseline else f" against {one.label}"
        return f"{other.label} {moved.percent:+.1f}%{ends}{against}"

    return name_some([described(*pair) for pair in race.open_pairs], 2)


def _between(race: Race[Group], before: Group, after: Group) -> Change | None:
    if (before, after) in race.changes:
        return race.changes[before, after]
    backwards = race.changes.get((after, before))
    return backwards and backwards.turned_round()


def _same(race: Race[Group], groups: Collection[Group]) -> str:
    ends = [moved.interval for pair, moved in race.changes.items() if set(pair) <= set(groups)]
    labels = [group.label for group in groups]
    names = " and ".join(labels) if len(labels) == 2 else name_some(labels, 3)
    widest = max((abs(end) for interval in ends for end in interval or [math.inf]), default=0.0)
    if race.open_pairs and widest > _MOST_SAME_PERCENT:
        return f"{names} cannot be told apart yet"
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
