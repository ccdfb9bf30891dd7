"""How much a metric changed between two sets of runs, and how sure that is.

A run gives one value, since its steps are not independent. The interval is on the values' logarithms: noise in a
time is proportional to that time, and a change is a ratio.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal

from ddp_lab.analysis.metrics import Direction

Verdict = Literal["baseline", "better", "worse", "same", "inconclusive"]

ERROR_RATE = 0.05  # of all the comparisons that are made together
MOST_REPEATS = 1000
_POWER = 0.8  # the chance that the advised number of repeats decides


@dataclass(frozen=True)
class Change:
    """Positive when the value rose."""

    difference: float  # of the logarithms' means, or of the means as a share of the baseline's
    variances: tuple[float, float]
    counts: tuple[int, int]
    logarithmic: bool
    error_rate: float

    @property
    def percent(self) -> float:
        return self._to_percent(self.difference)

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """In percent. One run says nothing of the noise, so each side needs two."""
        if min(self.counts) < 2:
            return None
        reach = self._reach(self.counts)
        return self._to_percent(self.difference - reach), self._to_percent(self.difference + reach)

    def verdict(self, better: Direction | None, gate_percent: float) -> Verdict:
        """A change that is real but seems smaller than the gate is inconclusive: more runs would call it `same`."""
        if self.interval is None:
            return "inconclusive"
        low, high = self.interval
        if -gate_percent <= low and high <= gate_percent:
            return "same"
        if better is None or low <= 0 <= high or abs(self.percent) <= gate_percent:
            return "inconclusive"
        return "worse" if (self.percent > 0) == (better == "lower") else "better"

    def regressed(self, better: Direction, gate_percent: float) -> bool | None:
        """Whether it is worse by more than the gate. None while that is neither shown nor ruled out."""
        if self.interval is None:
            return None
        low, high = self.interval
        least, most = (low, high) if better == "lower" else (-high, -low)
        return True if least > gate_percent else False if most <= gate_percent else None

    def repeats_to_exclude(self, percent: float) -> int | None:
        """About how many runs a side would take `percent` out of the interval. None if too many."""
        edge = math.log(max(1 + percent / 100, 1e-9)) if self.logarithmic else percent / 100
        margin, luck = abs(self.difference - edge), NormalDist().inv_cdf(_POWER) * math.sqrt(sum(self.variances))
        if margin == 0:
            return None
        # With the variances known it would take this many, which saves the search most of its way.
        known = (NormalDist().inv_cdf(1 - self.error_rate / 2) * math.sqrt(sum(self.variances)) + luck) / margin
        for count in range(max(min(self.counts) + 1, int(min(known, MOST_REPEATS) ** 2)), MOST_REPEATS + 1):
            if self._reach((count, count)) + luck / math.sqrt(count) < margin:
                return count
        return None

    def _reach(self, counts: tuple[int, int]) -> float:
        """Banerjee's interval: each side's own Student margin, added in quadrature.

        For normal noise it holds its confidence whatever the counts and the variances. Welch's does not: when two
        runs agree by chance, it credits them with the degrees of freedom of a large baseline.
        """
        from scipy.special import stdtrit  # Student's quantile; scipy.stats takes a second longer to import

        margins = (
            float(stdtrit(count - 1, 1 - self.error_rate / 2)) * math.sqrt(variance / count)
            for variance, count in zip(self.variances, counts, strict=True)
        )
        return math.hypot(*margins)

    def _to_percent(self, difference: float) -> float:
        return 100 * (math.expm1(min(difference, 100)) if self.logarithmic else difference)


def change(baseline: Sequence[float], values: Sequence[float], comparisons: int = 1) -> Change | None:
    """The intervals of `comparisons` such changes hold all at once (Bonferroni). None where there is no ratio."""
    if not baseline or not values:
        return None
    logarithmic = min(*baseline, *values) > 0
    if logarithmic:
        before, after = ([math.log(value) for value in side] for side in (baseline, values))
    elif unit := abs(fmean(baseline)) or float(not any((*baseline, *values))):
        before, after = ([value / unit for value in side] for side in (baseline, values))
    else:
        return None
    variances, counts = (variance(before), variance(after)), (len(before), len(after))
    return Change(fmean(after) - fmean(before), variances, counts, logarithmic, ERROR_RATE / max(1, comparisons))


def typical(values: Sequence[float]) -> float | None:
    """The geometric mean, whose ratios are the changes; the plain mean where a value is not positive."""
    if len(set(values)) < 2:
        return values[0] if values else None
    return math.exp(fmean(map(math.log, values))) if min(values) > 0 else fmean(values)


def variation_percent(values: Sequence[float]) -> float | None:
    """The standard deviation between runs, as a share of their mean."""
    if len(values) < 2 or not fmean(values):
        return None
    return 100 * math.sqrt(variance(values)) / abs(fmean(values))


def variance(values: Sequence[float]) -> float:
    """Exactly 0 for equal values. statistics.variance works in fractions, and is many times slower."""
    if len(set(values)) < 2:
        return 0.0
    mean = fmean(values)
    return math.fsum((value - mean) * (value - mean) for value in values) / (len(values) - 1)
