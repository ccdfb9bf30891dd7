"""Charts with a row or a curve for each group of runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from ddp_lab.analysis.comparison import Comparison, Entry
from ddp_lab.analysis.groups import Group
from ddp_lab.analysis.intervals import typical
from ddp_lab.analysis.losses import read_curves
from ddp_lab.analysis.remarks import signed, span
from ddp_lab.analysis.runs import is_number
from ddp_lab.report.chart import (
    BLUE,
    GREEN,
    GREY,
    MOST_COLUMNS,
    MOST_LINES,
    ORANGE,
    RED,
    Chart,
    Trace,
    axis,
    bin_size,
    binned,
    colours,
    figures,
    label,
    line,
    rows_axis,
    step_axis,
)

_VERDICT_COLOURS = {"baseline": GREY, "better": GREEN, "worse": RED, "same": BLUE, "inconclusive": ORANGE}
_MOST_ROWS, _CURVES_A_GROUP = 40, 5
_DASHES = ("solid", "dash", "dot", "dashdot")  # curves that agree would hide each other


def comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    for index, metric in enumerate(comparison.metrics):
        entries = [entry for entry in comparison.entries if entry.judgements[index].runs]
        shown, cut = _most_telling(entries, index), ""
        if len(shown) < len(entries):
            cut = f" Of {len(entries)} groups, these are the {len(shown)} that stand out most."
        if any(entry.judgements[index].change for entry in shown):
            yield _changes(shown, index, comparison.question.gate_percent, cut)
        if sum(entry.judgements[index].runs for entry in shown) > 1:
            yield _runs(shown, metric.name, cut)
    yield from _scaling(comparison.entries)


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
                marks.append(_upright(entry.loss.parts_at_step, colour, "dot"))
        if traces:
            caption = "The mean of each group's runs, warm-up included."
            caption += " A dotted upright marks where a curve parts from its baseline's." if marks else ""
            caption += f" {MOST_LINES} of {len(entries)} groups are drawn." if len(entries) > MOST_LINES else ""
            steps = [step for trace in traces for step in trace["x"]]
            layout = {"xaxis": step_axis(steps), "yaxis": axis("loss"), "shapes": marks, "hovermode": "x unified"}
            yield Chart(f"Loss of workload={workload}", caption, traces, layout, height=320)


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


def size_phrase(size_bytes: float) -> str:
    units = [(unit, 2**power) for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10))]
    unit, scale = next((pair for pair in units if size_bytes >= pair[1]), ("B", 1))
    return f"{round(size_bytes / scale, 1):g} {unit}"


def _most_telling(entries: Sequence[Entry], index: int) -> list[Entry]:
    def interest(entry: Entry) -> tuple[bool, float]:
        judgement = entry.judgements[index]
        return judgement.verdict in ("worse", "better"), abs(judgement.change.percent) if judgement.change else 0.0

    kept: set[Group | None] = set()
    for entry in sorted(entries, key=interest, reverse=True):
        if len(kept) < _MOST_ROWS:
            kept |= {entry.group, entry.baseline or entry.group}
    return [entry for entry in entries if entry.group in kept]


def _changes(entries: Sequence[Entry], index: int, gate_percent: float, cut: str) -> Chart:
    traces, metric = [], entries[0].judgements[index].metric
    for verdict, colour in _VERDICT_COLOURS.items():
        points = []  # row, change, low, high, words
        for row, judgement in enumerate(entry.judgements[index] for entry in entries):
            if judgement.verdict == verdict == "baseline":
                points.append((row, 0.0, 0.0, 0.0, "baseline"))
            elif judgement.verdict == verdict and (moved := judgement.change):
                words = f"{signed(moved.percent)} ({span(moved.interval) if moved.interval else 'no interval'})"
                points.append((row, moved.percent, *(moved.interval or (moved.percent, moved.percent)), words))
        if points:
            rows, middles, lows, highs, texts = map(list, zip(*points, strict=True))
            reach = {
                "array": figures(numpy.subtract(highs, middles)),
                "arrayminus": figures(numpy.subtract(middles, lows)),
            }
            traces.append(
                {"type": "scatter", "mode": "markers", "name": verdict, "x": figures(middles), "y": rows, "text": texts}
                | {"marker": {"color": colour, "size": 10}, "hoverinfo": "text"}
                | {"error_x": {**reach, "symmetric": False, "color": colour, "thickness": 2.5, "width": 0}}
            )
    band = {"type": "rect", "yref": "paper", "x0": -gate_percent, "x1": gate_percent, "y0": 0, "y1": 1}
    shapes = [band | {"fillcolor": BLUE, "opacity": 0.09, "line": {"width": 0}, "layer": "below"}, _upright(0, GREY)]
    way = f"; {metric.better} is better" if metric.better else ""
    x = axis(f"change from the baseline{way}", ticksuffix="%")
    layout = {"xaxis": x, "yaxis": rows_axis([entry.group.label for entry in entries]), "shapes": shapes}
    caption = f"Bars are confidence intervals. One that lies in the band of ±{gate_percent:g}% counts as the same.{cut}"
    return Chart(f"Change in {metric.name}", caption, traces, layout, height=_height(entries))


def _runs(entries: Sequence[Entry], metric: str, cut: str) -> Chart:
    runs = [
        (row, run.result.metrics[metric], label(run.name))
        for row, entry in enumerate(entries)
        for run in entry.group.passed
        if run.result and metric in run.result.metrics
    ]
    rows, values, names = map(list, zip(*runs, strict=True))
    dots = {"type": "scatter", "mode": "markers", "name": "a run", "x": figures(values), "y": rows, "text": names}
    dots |= {"marker": {"color": BLUE, "size": 9, "opacity": 0.5}, "hovertemplate": "run %{text}: %{x}<extra></extra>"}
    means = [typical(entry.group.values(metric)) or 0.0 for entry in entries]
    ticks = {"type": "scatter", "mode": "markers", "name": "mean", "x": figures(means), "y": list(range(len(means)))}
    ticks |= {
        "marker": {"symbol": "line-ns-open", "size": 18, "color": "#1c2430", "line": {"width": 2}},
        "hoverinfo": "x",
    }
    layout = {"xaxis": axis(label(metric)), "yaxis": rows_axis([entry.group.label for entry in entries])}
    caption = f"Each run that passed counts once, however many steps it has.{cut}"
    return Chart(f"{metric} of each run", caption, [dots, ticks], layout, height=_height(entries))


def _scaling(entries: Sequence[Entry]) -> Iterator[Chart]:
    series = defaultdict(list)
    for scaling in (entry.scaling for entry in entries if entry.scaling):
        series[scaling.smallest].append(scaling)
    traces = []
    for (smallest, points), colour in zip(list(series.items())[:MOST_LINES], colours(), strict=False):
        points.sort(key=lambda point: point.world_size)
        middles = numpy.array([point.efficiency_percent for point in points])
        lows, highs = numpy.array([point.interval or (point.efficiency_percent,) * 2 for point in points]).T
        errors = {"array": figures(highs - middles), "arrayminus": figures(middles - lows), "symmetric": False}
        trace = line(f"from {smallest.label}", [point.world_size for point in points], middles, colour)
        traces.append(trace | {"error_y": {**errors, "color": colour, "width": 3}, "marker": {"size": 7}})
    if traces:
        sizes = sorted({size for trace in traces for size in trace["x"]})
        y = axis("efficiency", ticksuffix="%", rangemode="tozero")
        caption = "Throughput per rank, as a share of that with the fewest ranks."
        yield Chart(
            "Scaling efficiency", caption, traces, {"xaxis": axis("ranks", type="log", tickvals=sizes), "yaxis": y}
        )


def _upright(x: float | None, colour: str, dash: str = "solid") -> dict[str, Any]:
    style = {"color": colour, "width": 1, "dash": dash}
    return {"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": style, "layer": "below"}


def _height(entries: Sequence[Entry]) -> int:
    return 100 + max(90, 26 * len(entries))
