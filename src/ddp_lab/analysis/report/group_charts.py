"""The comparison as charts: changes with their intervals, the runs behind them, and scaling."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy

from ddp_lab.analysis.compare.comparison import Comparison, Entry, Judgement
from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.intervals import typical
from ddp_lab.analysis.compare.remarks import signed, span
from ddp_lab.analysis.report.chart import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MOST_LINES,
    ORANGE,
    RED,
    Chart,
    Trace,
    axis,
    colours,
    figures,
    label,
    line,
    rows_axis,
    upright,
)

_VERDICT_COLOURS = {"baseline": GREY, "better": GREEN, "worse": RED, "lost": RED, "same": BLUE, "inconclusive": ORANGE}
_MOST_ROWS = 40


def comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    for metric in comparison.metrics:
        judged = {e.group: found for e in comparison.entries if (found := e.judgement_of(metric)) and found.runs}
        shown, cut = _most_telling([entry for entry in comparison.entries if entry.group in judged], judged), ""
        if len(shown) < len(judged):
            cut = f" Of {len(judged)} groups, these are the {len(shown)} that stand out most."
        judgements = [judged[entry.group] for entry in shown]
        if any(judgement.change for judgement in judgements):
            yield _changes(shown, judgements, comparison.question.gate_percent, cut)
        if sum(judgement.runs for judgement in judgements) > 1:
            yield _runs(shown, metric.name, cut)
    yield from _scaling(comparison.entries)


def _most_telling(entries: Sequence[Entry], judged: Mapping[Group, Judgement]) -> list[Entry]:
    def interest(entry: Entry) -> tuple[bool, float]:
        judgement = judged[entry.group]
        return judgement.verdict in ("worse", "better"), abs(judgement.change.percent) if judgement.change else 0.0

    kept: set[Group | None] = set()
    for entry in sorted(entries, key=interest, reverse=True):
        if len(kept) < _MOST_ROWS:
            kept |= {entry.group, entry.baseline or entry.group}
    return [entry for entry in entries if entry.group in kept]


def _changes(entries: Sequence[Entry], judgements: Sequence[Judgement], gate_percent: float, cut: str) -> Chart:
    traces: list[Trace] = []
    metric = judgements[0].metric
    for verdict, colour in _VERDICT_COLOURS.items():
        points = []  # row, change, low, high, words
        for row, judgement in enumerate(judgements):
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
    shapes = [band | {"fillcolor": BLUE, "opacity": 0.09, "line": {"width": 0}, "layer": "below"}, upright(0, GREY)]
    way = f"; {metric.better} is better" if metric.better else ""
    x = axis(f"change{way}", ticksuffix="%")
    # The interval of a few noisy runs can be so wide that all else would shrink to a point.
    x["autorangeoptions"] = {"clipmax": 100 + 2 * max([0, *(point for trace in traces for point in trace["x"])])}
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
    dots: Trace = {
        "type": "scatter",
        "mode": "markers",
        "name": "a run",
        "x": figures(values),
        "y": rows,
        "text": names,
    }
    dots |= {"marker": {"color": BLUE, "size": 9, "opacity": 0.5}, "hovertemplate": "run %{text}: %{x}<extra></extra>"}
    means = [typical(entry.group.values(metric)) or 0.0 for entry in entries]
    ticks: Trace = {
        "type": "scatter",
        "mode": "markers",
        "name": "mean",
        "x": figures(means),
        "y": list(range(len(means))),
    }
    ticks |= {
        "marker": {"symbol": "line-ns-open", "size": 18, "color": INK, "line": {"width": 2}},
        "hoverinfo": "x",
    }
    layout = {"xaxis": axis(label(metric)), "yaxis": rows_axis([entry.group.label for entry in entries])}
    caption = f"Each run that passed counts once, however many steps it has.{cut}"
    return Chart(f"{metric} of each run", caption, [dots, ticks], layout, height=_height(entries))


def _scaling(entries: Sequence[Entry]) -> Iterator[Chart]:
    series = defaultdict(list)
    for scaling in (entry.scaling for entry in entries if entry.scaling):
        series[scaling.smallest].append(scaling)
    traces: list[Trace] = []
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


def _height(entries: Sequence[Entry]) -> int:
    return 100 + max(90, 26 * len(entries))
