"""Run folders as pandas frames."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas

from ddp_lab.analysis.runs import read_runs


class Runs(NamedTuple):
    runs: pandas.DataFrame
    """A row a run: `run`, `path`, `status`, each config key as on the command line, and each metric."""
    steps: pandas.DataFrame
    """A row a rank and step: `run`, `rank`, and the fields of metrics_rank{r}.jsonl."""


def load_runs(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Runs:
    """Read the runs in and below one path or several. A run that cannot be read costs a warning."""
    runs, problems = read_runs(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    rows = [
        {"run": run.name, "path": str(run.folder.path), "status": run.status, **run.config}
        | ({"label": run.result.label, **run.result.metrics} if run.result else {})
        for run in runs
    ]
    steps = [
        {"run": run.name, "rank": rank, **line}
        for run in runs
        for rank in run.folder.ranks_with_steps()
        for line in run.folder.rank(rank).read_steps()
    ]
    always = ["run", "rank", "step", "warmup", "step_time_ms"]
    return Runs(pandas.DataFrame(rows), pandas.DataFrame(steps, columns=None if steps else always))
