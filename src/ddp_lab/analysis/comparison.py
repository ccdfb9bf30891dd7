"""Runs side by side: the keys that differ, and the metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_lab.analysis.runs import Run
from ddp_lab.errors import InvalidInput, suggest
from ddp_lab.phrases import name_some
from ddp_lab.schema import show

DEFAULT_METRICS = (
    "step_time_ms_median",
    "step_time_ms_p95",
    "samples_per_s",
    "tokens_per_s",
    "bucket_count",
    "comm_hidden_ms_median",
    "comm_exposed_ms_median",
    "loss_mean",
    "memory_peak_mib",
)


@dataclass(frozen=True)
class Comparison:
    columns: list[str]
    metrics: list[str]  # those of the columns that are metrics
    rows: list[dict[str, Any]]
    remarks: list[str]


def compare(runs: Sequence[Run], metrics: Sequence[str] | None = None) -> Comparison:
    measured = [run.result.metrics if run.result else {} for run in runs]
    known = {name for values in measured for name in values}
    for name in metrics or ():
        if name not in known:
            raise InvalidInput(f"--metric {name}: no run has this metric. {suggest(name, known)}")
    shown = [name for name in metrics or DEFAULT_METRICS if name in known]
    keys = differing_keys(runs)
    rows = [
        {"run": run.name, "status": run.status}
        | {key: show(run.config[key]) if key in run.config else None for key in keys}
        | {name: values.get(name) for name in shown}
        for run, values in zip(runs, measured, strict=True)
    ]
    return Comparison(["run", *keys, "status", *shown], shown, rows, _remarks(runs))


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """A key that only follows from another choice, as precision.tf32 does from precision, is left out."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "output_root")
    differing = []
    for key in keys:
        group, dot, _ = key.partition(".")
        values = defaultdict(set)
        for run in runs:
            values[run.config.get(group) if dot else None].add(show(run.config.get(key)))
        if any(len(seen) > 1 for seen in values.values()):
            differing.append(key)
    return differing


def _remarks(runs: Sequence[Run]) -> list[str]:
    named = defaultdict(list)
    for run in runs:
        if run.result is None:
            continue
        remarks = [f"{finding.kind}: {finding.message}" for finding in run.result.findings[:1]]
        remarks += [f"{check.name}: {check.detail}" for check in run.result.checks if check.passed is False]
        if remark := run.result.error or next(iter(remarks), None):
            named[remark.splitlines()[0]].append(run.name)
    return [f"{name_some(names, 8)}: {remark}" for remark, names in named.items()]
