"""How much a metric changed between two sets of runs, and how sure that is.

A run gives one value, since its steps are not independent. The interval is on the values' logarithms: noise in a
time is proportional to that time, and a change is a ratio.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Literal

from ddp_lab.analysis.metrics import Direction

Verdict = Literal["baseline", "better", "worse", "same", "inconclusive", "lost"]

ERROR_RATE = 0.05  # of all the comparisons that are made together
MOST_REPEATS = 1000
_POWER = 0.8  # the chance that the advised number of repeats decides
_SKEW_ALLOWANCE = 2 / 3  # twice the first term of the Edgeworth expansion, since few rounds understate a skew
_MOST_DEVIATIONS = 1.5  # that the allowance grows with: the first intervals are wide enough as they are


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

    def turned_round(self) -> "Change":
        """The change from the other side to the baseline."""
        return replace(self, difference=-self.difference, variances=self.variances[::-1], counts=self.counts[::-1])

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


@dataclass(frozen=True)
class PairedChange(Change):
    """From the differences within rounds, in which a drift of the machine's speed cancels.

    Its interval is a confidence sequence: it holds after every round at once, so a sweep may stop when it likes.
    """

    skewness: float  # of the differences

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """In percent. The first few rounds give none. It reaches further on the side of the longer tail."""
        deviations = self._deviations(self.counts[0])
        if math.isinf(deviations):
            return None
        reach = self._reach(self.counts)
        allowance = _SKEW_ALLOWANCE * self.skewness * min(deviations, _MOST_DEVIATIONS)
        below, above = 1 + max(0.0, -allowance), 1 + max(0.0, allowance)
        return self._to_percent(self.difference - reach * below), self._to_percent(self.difference + reach * above)

    def turned_round(self) -> Change:
        return replace(self, difference=-self.difference, skewness=-self.skewness)

    def _reach(self, counts: tuple[int, int]) -> float:
        return self._deviations(counts[0]) * math.sqrt(self.variances[0])

    def _deviations(self, rounds: int) -> float:
        """Half the width, in standard deviations: the t-test's Gaussian-mixture martingale (Wang and Ramdas, 2025)."""
        # Any prior is valid. A smaller one brings the first interval forward, which many comparisons would put off.
        prior = math.sqrt(self.error_rate / ERROR_RATE)
        weight = rounds + prior
        level = (self.error_rate**2 * prior / weight) ** (1 / rounds)
        room = weight * level - prior
        return math.sqrt(weight * (1 - level) / room) if room > 0 else math.inf


def change(baseline: Sequence[float], values: Sequence[float], comparisons: int = 1) -> Change | None:
    """The intervals of `comparisons` such changes hold all at once (Bonferroni). None where there is no ratio."""
    if not (scaled := _scaled(baseline, values)):
        return None
    before, after, logarithmic = scaled
    variances, counts = (variance(before), variance(after)), (len(before), len(after))
    return Change(fmean(after) - fmean(before), variances, counts, logarithmic, ERROR_RATE / max(1, comparisons))


def paired_change(
    baseline: Mapping[Hashable, float], values: Mapping[Hashable, float], comparisons: int = 1
) -> Change | None:
    """The same from values by round. Only the rounds in which both ran count."""
    rounds = [key for key in baseline if key in values]
    if not (scaled := _scaled([baseline[key] for key in rounds], [values[key] for key in rounds])):
        return None
    before, after, logarithmic = scaled
    differences = [ours - theirs for theirs, ours in zip(before, after, strict=True)]
    mean = fmean(differences)
    second, third = (fmean([(difference - mean) ** power for difference in differences]) for power in (2, 3))
    skewness, counts = third / second**1.5 if second > 1e-24 else 0.0, (len(rounds), len(rounds))
    return PairedChange(mean, (second, 0.0), counts, logarithmic, ERROR_RATE / max(1, comparisons), skewness)


def _scaled(baseline: Sequence[float], values: Sequence[float]) -> tuple[list[float], list[float], bool] | None:
    """Both as logarithms (True), or else as shares of the baseline's mean."""
    if not baseline or not values:
        return None
    if min(*baseline, *values) > 0:
        return list(map(math.log, baseline)), list(map(math.log, values)), True
    if unit := abs(fmean(baseline)) or float(not any((*baseline, *values))):
        return [value / unit for value in baseline], [value / unit for value in values], False
    return None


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
