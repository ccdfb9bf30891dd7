"""Where a sweep with repeat=auto stands: which setting leads, which have lost, and which must run again.

It follows from the runs alone, so the sweep that stops on it and a later `compare` agree.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Generic, TypeVar

from ddp_lab.analysis.compare.intervals import Change, Verdict, paired_change
from ddp_lab.analysis.metrics import Metric

Setting = TypeVar("Setting", bound=Hashable)
MOST_SETTINGS = 100  # every pair of them is compared after every round


@dataclass(frozen=True)
class Race(Generic[Setting]):
    metric: Metric
    rounds: int
    baseline: Setting
    leader: Setting
    contenders: list[Setting]  # those that have neither lost nor failed, in the sweep's order
    lost_to: dict[Setting, Setting]
    open_pairs: list[tuple[Setting, Setting]]
    changes: dict[tuple[Setting, Setting], Change]  # from the one that the sweep names earlier to the later

    @property
    def running(self) -> list[Setting]:
        """Those that another round needs."""
        return list(dict.fromkeys(setting for pair in self.open_pairs for setting in pair))


def pairs_among(settings: int) -> int:
    """Any setting may come to lead, so the intervals of all pairs must hold together."""
    return settings * (settings - 1) // 2


def race(
    values: Mapping[Setting, Mapping[Hashable, float]],
    metric: Metric,
    gate_percent: float,
    comparisons: int,
    failed: Sequence[Setting] = (),
) -> Race[Setting] | None:
    """`values` has each setting's value by round, the baseline first. None if it is alone, or if none is sound."""
    sound = [setting for setting, own in values.items() if own and setting not in failed]
    changes = {
        (one, other): moved
        for one, other in itertools.combinations(sound, 2)
        if (moved := paired_change(values[one], values[other], comparisons))
    }
    if len(values) < 2 or not sound:
        return None
    # A pair stays open if it has no round in common yet, as when a setting was added to the sweep.
    verdicts: dict[tuple[Setting, Setting], Verdict] = dict.fromkeys(itertools.combinations(sound, 2), "inconclusive")
    lost_to: dict[Setting, Setting] = {}
    rises: dict[Setting, list[float]] = {setting: [0.0] for setting in sound}  # over each of the others
    for (one, other), moved in changes.items():
        verdicts[one, other] = verdict = moved.verdict(metric.better, gate_percent)
        if verdict in ("better", "worse"):
            lost_to.setdefault(*((one, other) if verdict == "better" else (other, one)))
    contenders = [setting for setting in sound if setting not in lost_to] or sound
    for (one, other), moved in changes.items():
        if one in contenders and other in contenders:
            rises[one].append(-moved.difference)
            rises[other].append(moved.difference)
    leader = (min if metric.better == "lower" else max)(contenders, key=lambda setting: fmean(rises[setting]))
    # A contender is settled once it is the same as the leader, and has its verdict against the baseline.
    open_pairs = [
        (one, other)
        for (one, other), verdict in verdicts.items()
        if verdict == "inconclusive"
        and other in contenders
        and (one == sound[0] or (one in contenders and leader in (one, other)))
    ]
    return Race(metric, max(map(len, values.values())), sound[0], leader, contenders, lost_to, open_pairs, changes)
