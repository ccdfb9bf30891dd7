"""Which size to use, from the runs that confirm the prediction. Its statistics are those of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ddp_lab.analysis.compare.intervals import Change, change, typical, variation_percent
from ddp_lab.analysis.metrics import TIME_PER_STEP, shared_default
from ddp_lab.analysis.tuning.prediction import Prediction

AS_GOOD_PERCENT = 5.0  # a gain that is ruled out beyond this leaves the default as good
_WORTH_PERCENT = 1.0
Verdict = Literal["faster", "as_good", "inconclusive", "unconfirmed"]
Metrics = Mapping[str, float]  # of one run


@dataclass(frozen=True)
class Size:
    prediction: Prediction
    runs: int
    measured_ms: float | None  # the median step, which is what is predicted
    mean_ms: float | None
    variation_percent: float | None
    change: Change | None  # of its cost, against the default's
    failed: bool
    lost: bool = False  # to another size, and so dropped out

    @property
    def error_percent(self) -> float | None:
        return 100 * (self.prediction.step_time_ms / self.measured_ms - 1) if self.measured_ms else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.change.interval if self.change else None


@dataclass(frozen=True)
class Choice:
    verdict: Verdict
    size: Size
    repeats: int | None = None  # about how many would decide, if these did not


def judge(predictions: Sequence[Prediction], runs: Mapping[float | None, Sequence[Metrics | None]]) -> list[Size]:
    """The default stands first. None is a run that failed."""
    passed = [list(filter(None, runs.get(prediction.bucket_cap_mb, ()))) for prediction in predictions]
    cost = shared_default(*(metrics for own in passed for metrics in own))
    costs = [[metrics[cost.name] for metrics in own] if cost else [] for own in passed]
    comparisons = sum(map(bool, costs[1:]))
    return [
        Size(
            prediction,
            runs=len(own),
            measured_ms=typical([metrics["step_time_ms_median"] for metrics in own]),
            mean_ms=typical([metrics[TIME_PER_STEP] for metrics in own]),
            variation_percent=variation_percent(costs[number]),
            change=change(costs[0], costs[number], comparisons) if number else None,
            failed=None in runs.get(prediction.bucket_cap_mb, ()),
        )
        for number, (prediction, own) in enumerate(zip(predictions, passed, strict=True))
    ]


def choose(sizes: Sequence[Size]) -> Choice:
    default, others = sizes[0], [size for size in sizes[1:] if not (size.failed or size.lost)]
    if len(sizes) == 1 or (any(size.lost for size in sizes) and not any(size.change for size in others)):
        return Choice("as_good", default)
    promising = [size for size in others if size.prediction.step_time_ms < default.prediction.step_time_ms]
    tried = sorted(((size.change, size) for size in others if size.change), key=lambda pair: pair[0].percent)
    if not tried:
        return Choice("unconfirmed", min(promising, key=lambda size: size.prediction.step_time_ms, default=default))
    for moved, size in tried:
        if moved.interval and moved.interval[1] < 0 and moved.percent <= -_WORTH_PERCENT:
            return Choice("faster", size)
    if all(moved.interval and moved.interval[0] >= -AS_GOOD_PERCENT for moved, _ in tried):
        return Choice("as_good", default)
    # The lowest of several noisy means is low by luck too, so it is offered only where the prediction agrees.
    for moved, size in tried:
        if moved.percent <= -_WORTH_PERCENT and size in promising:
            return Choice("inconclusive", size, moved.repeats_to_exclude(0) if moved.interval else None)
    moved = tried[0][0]
    return Choice("inconclusive", default, moved.repeats_to_exclude(-AS_GOOD_PERCENT) if moved.interval else None)
