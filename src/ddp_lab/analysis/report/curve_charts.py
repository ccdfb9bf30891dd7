"""Charts with a curve for each group of runs: loss, the user's own metrics, and bandwidth."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy

from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.intervals import typical
from ddp_lab.analysis.compare.losses import read_curves
from ddp_lab.analysis.report.chart import (
    MOST_LINES,
    Chart,
    Trace,
    axis,
    bin_size,
    binned,
    colours,
    label,
    line,
    size_phrase,
    step_axis,
    upright,
)
from ddp_lab.analysis.runs import is_number
from ddp_lab.analysis.step_grid import MOST_COLUMNS
from ddp_lab.core.runs.logged import mean_logged

_CURVES_A_GROUP, _MOST_LOGGED = 5, 8
_DASHES = ("solid", "dash", "dot", "dashdot")  # curves that agree would hide each other


def loss_charts(comparison: Comparison) -> Iterator[Chart]:
    """One a workload. Curves that part come first, with their baselines."""
    parted = [entry for entry in comparison.entries if entry.loss and not entry.loss.agrees]
    first = {group for entry in parted[: MOST_LINES // 2] for group in (entry.group, entry.baseline)}
    workloads = defaultdict(list)
    for entry in comparison.entries:
        workloads[entry.group.config.get("workload")].append(entry)
    for workload, entries in workloads.items():
        chosen = {entry.group for entry in sorted(entries, key=lambda entry: entry.group not in first)[:MOST_LINES]}
        traces: list[Trace] = []
        marks = []
        for entry, colour in zip((entry for entry in entries if entry.group in chosen), colours(), strict=False):
            group = entry.group
            if not (curves := read_curves(group.passed[:_CURVES_A_GROUP] or group.runs[:1])):
                continue
            steps = sorted(curves)
            size = bin_size(len(steps), 4 * MOST_COLUMNS)
            losses = binned(numpy.array([sum(curves[step]) / len(curves[step]) for step in steps]), size)
            name = group.label if group.passed else f"{group.label} ({group.runs[0].status})"
            traces.append(line(name, steps[::size], losses, colour, dash=_DASHES[len(traces) % len(_DASHES)]))
            if entry.loss and not entry.loss.agrees:
                marks.append(upright(entry.loss.parts_at_step, colour, "dot"))
        if traces:
            caption = "The mean of each group's runs, warm-up included."
            caption += " A dotted upright marks where a curve parts from its baseline's." if marks else ""
            caption += f" {MOST_LINES} of {len(entries)} groups are drawn." if len(entries) > MOST_LINES else ""
            steps = [step for trace in traces for step in trace["x"]]
            layout = {"xaxis": step_axis(steps), "yaxis": axis("loss"), "shapes": marks, "hovermode": "x unified"}
            yield Chart(f"Loss of workload={workload}", caption, traces, layout, height=320)


def logged_charts(groups: Sequence[Group]) -> Iterator[Chart]:
    """One for each name that `ddp_lab.log` or a workload's `evaluate` gave."""
    traces: dict[str, list[Trace]] = defaultdict(list)
    for index, (group, colour) in enumerate(zip(groups[:MOST_LINES], colours(), strict=False)):
        values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for run in group.passed[:_CURVES_A_GROUP] or group.runs[:1]:
            for name, curve in mean_logged(run.ranks).items():
                for step, value in curve.items():
                    values[name][step].append(value)
        for name, by_step in values.items():
            steps, size = sorted(by_step), bin_size(len(by_step), 4 * MOST_COLUMNS)
            means = binned(numpy.array([numpy.mean(by_step[step]) for step in steps]), size)
            traces[name].append(line(group.label, steps[::size], means, colour, dash=_DASHES[index % len(_DASHES)]))
    for name, lines in list(traces.items())[:_MOST_LOGGED]:
        caption = "Your own metric: the mean over the ranks that logged it, and over each group's runs."
        caption += f" {MOST_LINES} of {len(groups)} groups are drawn." if len(groups) > MOST_LINES else ""
        x = step_axis([step for trace in lines for step in trace["x"]])
        yield Chart(
            name, caption, lines, {"xaxis": x, "yaxis": axis(label(name)), "hovermode": "x unified"}, height=320
        )


def bandwidth_charts(groups: Sequence[Group]) -> Iterator[Chart]:
    """One an operation, with a curve for each group and type."""
    points: dict[str, dict[tuple[str, str], dict[float, list[float]]]] = defaultdict(dict)
    for group in groups:
        for run in group.passed or group.runs[:1]:
            rows = run.result.tables.get("collectives") if run.result else None
            for row in rows if isinstance(rows, list) else ():
                if isinstance(row, dict) and is_number(row.get("size_bytes")) and is_number(row.get("busbw_gbps")):
                    name = group.label if group.passed else f"{group.label} ({run.status})"
                    curve = points[str(row.get("op"))].setdefault((name, str(row.get("type"))), {})
                    curve.setdefault(row["size_bytes"], []).append(row["busbw_gbps"])
    colour_of = dict(zip(dict.fromkeys(key for curves in points.values() for key in curves), colours(), strict=False))
    several_types = len({kind for _, kind in colour_of}) > 1
    for operation, curves in points.items():
        traces, all_sizes = [], set()
        for (name, kind), curve in list(curves.items())[:MOST_LINES]:
            if sizes := sorted(size for size in curve if size > 0):
                rates = [typical(curve[size]) or 0.0 for size in sizes]
                trace = line(f"{name} {kind}" if several_types else name, sizes, rates, colour_of[name, kind])
                hover = {"text": list(map(size_phrase, sizes)), "hovertemplate": "%{text}: %{y} GB/s"}
                traces.append(trace | {"mode": "lines+markers", **hover})
                all_sizes.update(sizes)
        if traces:
            ticks = sorted(all_sizes)[:: bin_size(len(all_sizes), 7)]
            x = axis("message size", type="log", tickvals=ticks, ticktext=list(map(size_phrase, ticks)))
            caption = "Bus bandwidth, which can be held against the link's rate whatever the number of ranks."
            caption += f" {MOST_LINES} of {len(curves)} curves are drawn." if len(curves) > MOST_LINES else ""
            yield Chart(operation, caption, traces, {"xaxis": x, "yaxis": axis("GB/s", rangemode="tozero")})
