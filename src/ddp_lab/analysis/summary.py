"""A job's metrics, from its ranks' steps. The ranks are read one at a time, so their number costs no memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from ddp_lab.analysis.step_table import StepTable, read_table
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.logged import mean_logged

_PHASES = ("input_ms", "forward_ms", "backward_ms", "optimizer_ms", "comm_hidden_ms", "comm_exposed_ms")
# The fields that are read, by how the ranks' values for a step become one.
_OF_THE_FIRST = ("warmup", "skipped")
_OF_THE_SLOWEST = ("step_time_ms", *_PHASES, "bucket_count")
_HIGHEST = ("input_ms", "compile_ms", "compute_ms", "memory_peak_mib", "memory_reserved_mib")
_COUNTS = ("samples", "tokens", "padding_tokens", "shared_tokens", "flops")
_SUMMED = (*_COUNTS, "matmul_tflops_per_s", "compute_ms", "loss")
_FIELDS = (*_OF_THE_FIRST, *_OF_THE_SLOWEST, *_HIGHEST, *_SUMMED)

Column = NDArray[numpy.float64]  # a value a step
Columns = dict[str, Column]


@dataclass
class _Steps:
    """The steps that every rank so far has finished."""

    numbers: Column
    first: Columns
    slowest: Columns
    highest: Columns
    total: Columns
    givers: Columns  # how many ranks are in each total
    ranks: int = 0

    @classmethod
    def like(cls, table: StepTable) -> "_Steps":
        def filled(names: Sequence[str], value: float) -> Columns:
            return {name: numpy.full(len(table), value) for name in names}

        first = {name: table[name].copy() for name in _OF_THE_FIRST}
        rest = filled(_OF_THE_SLOWEST, -math.inf), filled(_HIGHEST, math.nan), filled(_SUMMED, 0.0)
        return cls(table["step"].copy(), first, *rest, filled(_SUMMED, 0.0))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, chosen: NDArray[Any]) -> "_Steps":
        parts = (self.first, self.slowest, self.highest, self.total, self.givers)
        first, slowest, highest, total, givers = ({name: part[name][chosen] for name in part} for part in parts)
        return _Steps(self.numbers[chosen], first, slowest, highest, total, givers, self.ranks)

    def add_rank(self, table: StepTable) -> None:
        """`table` has the same steps."""
        is_slower = table["step_time_ms"] > self.slowest["step_time_ms"]
        for name, column in self.slowest.items():
            numpy.copyto(column, table[name], where=is_slower)
        for name, column in self.highest.items():
            numpy.fmax(column, table[name], out=column)
        for name, column in self.total.items():
            is_given = ~numpy.isnan(table[name])
            numpy.add(column, table[name], out=column, where=is_given)
            self.givers[name] += is_given
        self.ranks += 1

    @property
    def seconds(self) -> float:
        return self.slowest["step_time_ms"].sum() / 1e3

    def all_give(self, name: str) -> bool:
        return bool((self.givers[name] == self.ranks).all())

    def every_step_has(self, name: str) -> bool:
        """From as many ranks, which in a pipeline are not all."""
        return bool(0 < self.givers[name].min() == self.givers[name].max())


def summarise(ranks: Sequence[RankFiles]) -> dict[str, float]:
    """Only steps that every rank finished count, and a step lasts as long as on its slowest rank."""
    last_logged = {name: curve[max(curve)] for name, curve in mean_logged(ranks).items()}
    return {name: value for name, value in last_logged.items() if math.isfinite(value)} | _of_steps(ranks)


def _of_steps(ranks: Sequence[RankFiles]) -> dict[str, float]:
    steps = _merge(read_table(files, _FIELDS) for files in ranks)
    if not steps:
        return {}
    metrics: dict[str, float] = {"total_steps": len(steps), "total_time_s": steps.seconds}
    measured = steps[steps.first["warmup"] != 1]
    if measured:
        metrics = _times(measured) | _throughput(measured) | _work(measured, steps) | _learning(measured) | metrics
    if compile_ms := numpy.nansum(steps.highest["compile_ms"]):
        metrics |= {"compile_time_s": compile_ms / 1e3, "compiling_steps": _known(measured.highest["compile_ms"]).size}
    for name, source in (
        ("memory_peak_mib", "memory_peak_mib"),
        ("memory_reserved_peak_mib", "memory_reserved_mib"),
    ):
        if (sizes := _known(steps.highest[source])).size:
            metrics[name] = sizes.max()
    if measured and steps.ranks == len(ranks) and measured.all_give("compute_ms"):
        metrics |= _imbalance(measured, ranks)
    return {name: value if isinstance(value, int) else float(f"{value:.8g}") for name, value in metrics.items()}


def _merge(tables: Iterable[StepTable]) -> _Steps | None:
    """Ranks without a step are left out."""
    steps = None
    for table in filter(len, tables):
        if steps is None:
            steps = _Steps.like(table)
        elif not numpy.array_equal(steps.numbers, table["step"]):
            _, ours, theirs = numpy.intersect1d(steps.numbers, table["step"], assume_unique=True, return_indices=True)
            steps, table = steps[ours], table[theirs]
        steps.add_rank(table)
    return steps


def _known(column: Column) -> Column:
    return column[~numpy.isnan(column)]


def _times(steps: _Steps) -> dict[str, float]:
    times = steps.slowest["step_time_ms"]
    metrics: dict[str, float] = {
        "step_time_ms_median": float(numpy.median(times)),
        "step_time_ms_mean": times.mean(),
        "step_time_ms_min": times.min(),
        "step_time_ms_p95": numpy.quantile(times, 0.95),
        "step_time_ms_max": times.max(),
    }
    for phase in _PHASES:
        if (values := _known(steps.slowest[phase])).size:
            metrics[f"{phase}_median"] = float(numpy.median(values))
    if "input_ms_median" in metrics and times.sum():
        # The others wait for the rank whose input is slowest, inside their own later phases.
        metrics["input_percent"] = 100 * numpy.nansum(steps.highest["input_ms"]) / times.sum()
    hidden, exposed = (numpy.nansum(steps.slowest[name]) for name in ("comm_hidden_ms", "comm_exposed_ms"))
    if hidden + exposed:
        metrics["comm_hidden_percent"] = 100 * hidden / (hidden + exposed)
    if not math.isnan(buckets := steps.slowest["bucket_count"][-1]):
        metrics["bucket_count"] = int(buckets)
    return metrics


def _imbalance(steps: _Steps, ranks: Sequence[RankFiles]) -> dict[str, float]:
    """Where ranks give their own `compute_ms`: each waits for as long as the busiest computes beyond it."""
    busiest, metrics = steps.highest["compute_ms"], {}
    if total_ms := len(ranks) * steps.slowest["step_time_ms"].sum():
        metrics["wait_percent"] = 100 * (len(ranks) * busiest - steps.total["compute_ms"]).clip(0).sum() / total_ms
    for files in ranks:
        table = read_table(files, ("compute_ms", "memory_peak_mib"))
        own = table[numpy.searchsorted(table["step"], steps.numbers)]
        metrics[f"compute_ms_rank{files.rank}"] = numpy.median(own["compute_ms"])
        metrics[f"wait_ms_rank{files.rank}"] = numpy.median(busiest - own["compute_ms"])
        metrics[f"memory_peak_mib_rank{files.rank}"] = numpy.nan_to_num(own["memory_peak_mib"]).max()
    return metrics


def _throughput(steps: _Steps) -> dict[str, float]:
    samples, tokens, padding, shared = (
        float(steps.total[name].sum()) for name in ("samples", "tokens", "padding_tokens", "shared_tokens")
    )
    metrics: dict[str, float] = {}
    if samples and steps.seconds:
        metrics |= {"samples_per_s": samples / steps.seconds, "global_batch_samples": round(samples / len(steps))}
    if tokens and steps.seconds and steps.every_step_has("tokens"):
        metrics["tokens_per_s"] = tokens / steps.seconds
        if steps.givers["padding_tokens"].any():
            metrics["padding_percent"] = 100 * padding / (tokens - shared + padding)
    return metrics


def _work(steps: _Steps, whole_job: _Steps) -> dict[str, float]:
    """For each rank: the operations that its real tokens need, beside what its device does in matrix products."""
    if not steps.seconds or not steps.all_give("flops"):
        return {}
    achieved = steps.total["flops"].sum() / steps.ranks / steps.seconds / 1e12
    metrics = {"tflops_per_s": achieved}
    if rates := whole_job.total["matmul_tflops_per_s"][-1]:
        rate = rates / whole_job.givers["matmul_tflops_per_s"][-1]
        metrics |= {"matmul_tflops_per_s": rate, "matmul_percent": 100 * achieved / rate}
    return metrics


def _learning(steps: _Steps) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if steps.every_step_has("loss"):  # a mean without the NaNs would look healthy
        losses = steps.total["loss"] / steps.givers["loss"]  # each rank of a script has its own
        metrics |= {"loss_mean": losses.mean(), "loss_last": losses[-1]}
    if (skipped := _known(steps.first["skipped"])).size:
        metrics["skipped_steps"] = int(skipped.sum())
    return metrics
