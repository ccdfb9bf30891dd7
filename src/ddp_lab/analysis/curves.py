"""A run's metrics step by step, with its ranks' values made one."""

import math
from collections import defaultdict

from ddp_lab.analysis.runs import Run
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.logged import Curve

_SUMMED = ("samples", "tokens", "padding_tokens", "shared_tokens", "flops")
_HIGHEST = ("_ms", "_mib")  # a step is as slow as its slowest rank
_NO_METRICS = ("step", "warmup")


def step_curves(run: Run) -> dict[str, Curve]:
    """Counts are summed over the ranks, times and memory are their highest, and the rest is their mean."""
    totals: dict[str, Curve] = defaultdict(dict)
    givers: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for rank in run.folder.ranks_with_steps():
        lines = {line["step"]: line for line in run.folder.rank(rank).read_steps() if isinstance(line["step"], int)}
        for step, line in lines.items():
            for name, given in line.items():
                if name in _NO_METRICS or not isinstance(given, int | float | None):
                    continue
                value, curve = _number(given), totals[name]
                if step not in curve:
                    curve[step] = value
                else:
                    curve[step] = max(curve[step], value) if name.endswith(_HIGHEST) else curve[step] + value
                givers[name][step] += 1
    for name, curve in totals.items():
        if name not in _SUMMED and not name.endswith(_HIGHEST):
            totals[name] = {step: total / givers[name][step] for step, total in curve.items()}
    return dict(totals)


def loss_curve(run: Run) -> Curve:
    """The mean over the ranks that have a loss at each step, and NaN where one of them is not finite."""
    if run.config.get("workload") != "script":  # in the lab's own loop every rank has the loss of the global batch
        return _losses_by_line(run.folder.rank(0))
    totals, givers = defaultdict[int, float](float), defaultdict[int, int](int)
    for rank in run.folder.ranks_with_steps():
        for step, loss in _losses(run.folder.rank(rank)).items():
            totals[step] += loss
            givers[step] += 1
    return {step: total / givers[step] for step, total in totals.items()}


def _losses(files: RankFiles) -> Curve:
    """A table is several times as fast to read, but cannot tell a loss that is missing from one that is not finite."""
    from ddp_lab.analysis.step_table import read_table  # Arrow is slow to import

    table = read_table(files, ["loss"])
    if not len(table) or math.isnan(table["loss"].sum()):
        return _losses_by_line(files)
    return dict(zip(table["step"].astype(int).tolist(), table["loss"].tolist(), strict=True))


def _losses_by_line(files: RankFiles) -> Curve:
    losses = {line["step"]: line.get("loss", "") for line in files.read_steps() if isinstance(line["step"], int)}
    return {step: _number(loss) for step, loss in losses.items() if isinstance(loss, int | float | None)}


def _number(value: float | None) -> float:
    return float(value) if value is not None and math.isfinite(value) else math.nan
