"""logged_rank{r}.jsonl: the user's own metrics, from `ddp_lab.log` and from a workload's `evaluate`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from ddp_lab.core.runs.files import append_line, parse_lines, read_blocks, to_json
from ddp_lab.core.runs.folder import RankFiles

Curve = dict[int, float]  # by step; NaN for a value that was not finite


def add_logged(files: RankFiles, step: int, name: str, value: float) -> None:
    append_line(files.path("logged", "jsonl"), to_json({"step": step, "name": name, "value": value}))


def read_logged(files: RankFiles) -> dict[str, Curve]:
    """Of several values for one step, the last counts."""
    curves: dict[str, Curve] = defaultdict(dict)
    for step, name, value in _entries(files):
        curves[name][step] = value
    return dict(curves)


def mean_logged(ranks: Iterable[RankFiles]) -> dict[str, Curve]:
    """At each step, the mean over the ranks that logged the name there."""
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for files in ranks:
        for name, curve in read_logged(files).items():
            for step, value in curve.items():
                values[name][step].append(value)
    return {name: {step: fmean(steps[step]) for step in sorted(steps)} for name, steps in values.items()}


def _entries(files: RankFiles) -> Iterator[tuple[int, str, float]]:
    for block in read_blocks(files.path("logged", "jsonl")):
        for line in parse_lines(block):
            match line:
                case {"step": int(step), "name": str(name), "value": int() | float() | None as value}:
                    yield step, name, value if value is not None and math.isfinite(value) else math.nan
