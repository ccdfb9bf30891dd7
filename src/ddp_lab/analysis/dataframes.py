"""Run folders as pandas frames."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas

from ddp_lab.analysis.runs import Run, as_numbers, read_runs
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.logged import read_logged
from ddp_lab.core.schema import show


class Runs(NamedTuple):
    runs: pandas.DataFrame
    """One row for each run: `run`, `path`, `status`, the first finding, the versions, the config and the metrics."""
    steps: pandas.DataFrame
    """One row for each rank and step: `run`, `rank`, the fields of metrics_rank{r}.jsonl, and what was logged."""


def load_runs(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Runs:
    """Read the runs in and below one path or several. A run that cannot be read is left out with a warning."""
    runs, problems = read_runs(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    table = pandas.DataFrame(map(_row, runs))
    for key in table.columns[table.columns.str.startswith("args.")]:
        texts = table[key].dropna()
        if numbers := as_numbers(list(map(str, texts))):
            table[key] = pandas.Series([int(n) if n.is_integer() else n for n in numbers], texts.index)
    steps = [
        {**line, "run": run.name, "rank": rank}
        for run in runs
        for rank in run.folder.ranks_with_steps()
        for line in _lines(run.folder.rank(rank))
    ]
    first = ["run", "rank", "step", "warmup", "step_time_ms"]
    return Runs(table, pandas.DataFrame(steps, columns=list(dict.fromkeys([*first, *(n for s in steps for n in s)]))))


def _row(run: Run) -> dict[str, Any]:
    finding = run.findings[0] if run.findings else None
    row = {"run": run.name, "path": str(run.folder.path), "status": run.status}
    found = {f"finding_{name}": getattr(finding, name, None) for name in ("cause", "ranks", "step", "where", "message")}
    about = row | {"finding": finding and finding.kind} | found | run.software | run.config
    if run.result:
        about["label"] = run.result.label
        about |= {f"logged_{name}" if name in about else name: value for name, value in run.result.metrics.items()}
    return {name: _hashable(value) for name, value in about.items()}


def _lines(files: RankFiles) -> Iterator[dict[str, Any]]:
    logged = read_logged(files)
    for line in files.read_steps():
        line = {name: _hashable(value) for name, value in line.items()}
        for name, curve in logged.items():
            if line["step"] in curve:
                line[f"logged_{name}" if name in line or name in ("run", "rank") else name] = curve[line["step"]]
        yield line


def _hashable(value: Any) -> Any:
    """pandas cannot group by a list or a mapping, nor by tuples of unequal lengths. So they become JSON."""
    return show(value) if isinstance(value, list | dict) else value
