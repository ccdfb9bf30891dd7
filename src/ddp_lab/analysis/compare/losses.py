"""Whether two groups' loss curves agree, and where they first part."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ddp_lab.analysis.compare.intervals import variance
from ddp_lab.analysis.curves import loss_curve
from ddp_lab.analysis.runs import Run

Curves = dict[int, list[float]]  # at each step, the runs' losses; NaN for one that is not finite

_STANDARD_ERRORS = 5  # so many that chance parts no curves, even over thousands of steps
_FLOOR = 0.01  # of the largest loss: near zero, a share of the loss itself means nothing


@dataclass(frozen=True)
class LossAgreement:
    steps: int  # that both have
    largest_percent: float  # of the finite differences
    parts_at_step: int | None = None
    baseline_loss: float | None = None  # this and the next at that step
    loss: float | None = None

    @property
    def agrees(self) -> bool:
        return self.parts_at_step is None


def read_curves(runs: Sequence[Run]) -> Curves:
    curves = defaultdict(list)
    for run in runs:
        for step, loss in loss_curve(run).items():
            curves[step].append(loss)
    return dict(curves)


def agreement(baseline: Curves, other: Curves, tolerance_percent: float) -> LossAgreement | None:
    """The mean curves part where they differ by more than the tolerance plus the baseline's own noise.

    Repeats share their seed, so that noise is zero unless the job is not deterministic.
    """
    steps = sorted(baseline.keys() & other.keys())
    if not steps:
        return None
    means = [(fmean(baseline[step]), fmean(other[step])) for step in steps]
    finite = [(step, before) for step, (before, _) in zip(steps, means, strict=True) if math.isfinite(before)]
    variances = {step: variance(baseline[step]) for step, _ in finite}
    usual_variance = fmean(variances.values()) if finite else 0.0  # a few repeats can agree by chance at one step
    floor = _FLOOR * max((abs(before) for _, before in finite), default=0.0) or 1e-12
    largest, parting = 0.0, None
    for step, (before, after) in zip(steps, means, strict=True):
        if math.isfinite(before) and math.isfinite(after):
            gap, scale = abs(after - before), max(abs(before), floor)
            shares = 1 / len(baseline[step]) + 1 / len(other[step])
            noise = _STANDARD_ERRORS * math.sqrt(max(variances[step], usual_variance) * shares)
            largest = max(largest, 100 * gap / scale)
            apart = gap > scale * (tolerance_percent / 100 + 1e-12) + noise
        else:
            apart = math.isfinite(before) != math.isfinite(after)
        if apart and parting is None:
            parting = step, before, after
    return LossAgreement(len(steps), largest, *(parting or ()))
