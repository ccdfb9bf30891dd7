"""A run's metrics step by step, with its ranks' values made one."""

import math
from collections import defaultdict
from collections.abc import Collection

from ddp_lab.analysis.runs import Run
from ddp_lab.core.runs.logged import Curve

_SUMMED = ("samples", "tokens", "padding_tokens", "shared_tokens", "flops")
_HIGHEST = ("_ms", "_mib")  # a step is as slow as its slowest rank
_NO_METRICS = ("step", "warmup")


def step_curves(run: Run, only: Collection[str] | None = None) -> dict[str, Curve]:
    """Counts are summed over the ranks, times and memory are their highest, and the rest is their mean."""
    totals: dict[str, Curve] = defaultdict(dict)
    givers: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    # In the lab's own loop every rank has the loss of the global batch.
    is_shared = only is not None and set(only) == {"loss"} and run.config.get("workload") != "script"
    for rank in [0] if is_shared else run.folder.ranks_with_steps():
        lines = {line["step"]: line for line in run.folder.rank(rank).read_steps() if isinstance(line["step"], int)}
        for step, line in lines.items():
            for name in line.keys() if only is None else line.keys() & only:
                if name in _NO_METRICS or not isinstance(value := line[name], int | float | None):
                    continue
                value, curve = float(value) if value is not None and math.isfinite(value) else math.nan, totals[name]
                if step not in curve:
                    curve[step] = value
                else:
                    curve[step] = max(curve[step], value) if name.endswith(_HIGHEST) else curve[step] + value
                givers[name][step] += 1
    for name, curve in totals.items():
        if name not in _SUMMED and not name.endswith(_HIGHEST):
            totals[name] = {step: total / givers[name][step] for step, total in curve.items()}
    return dict(totals)
