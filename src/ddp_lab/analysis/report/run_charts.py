"""Charts of one run's ranks and steps. With many ranks they show the extremes, which is where trouble is."""

from collections.abc import Iterator
from typing import Any

import numpy
from numpy.typing import NDArray

from ddp_lab.analysis.report.bucket_chart import bucket_chart
from ddp_lab.analysis.report.chart import (
    BLUE,
    GREEN,
    MOST_LINES,
    ORANGE,
    PURPLE,
    RED,
    Chart,
    Trace,
    axis,
    bin_size,
    binned,
    colours,
    figures,
    line,
    rows_axis,
    skipping_gaps,
    step_axis,
)
from ddp_lab.analysis.report.verify_chart import verify_charts
from ddp_lab.analysis.runs import Run
from ddp_lab.analysis.step_grid import MEMORY_FIELDS, MOST_COLUMNS, Grid, Outline, StepGrid, read_grid
from ddp_lab.core.phrases import number
from ddp_lab.core.runs.sketches import is_verification

_PART_COLOURS = {"input": GREEN, "waiting for peers": ORANGE, "exposed communication": PURPLE}
_WAIT_COLOURS = [[0, "#fffaf0"], [0.35, "#f8cf8e"], [0.7, ORANGE], [1, "#9c4a0b"]]
_NOTABLE = 0.2  # of the step time. The colours reach at least so far, or a healthy run's jitter would look alarming.
_MOST_MAP_ROWS, _MOST_BARS, _MOST_RANK_BARS = 64, 60, 12


def run_charts(run: Run) -> Iterator[Chart]:
    if is_verification(run.folder):  # its times are those of the sketching
        yield from verify_charts(run.folder)
        return
    if (grid := read_grid(run.folder)) is None:
        return
    yield _per_rank("Step time per rank", "ms", grid.outlines["step_time_ms"], "")
    if grid.waiting is not None:
        yield _waiting_map(grid, grid.waiting)
    if grid.parts:
        yield from _splits(grid)
    if chart := bucket_chart(run, grid):
        yield chart
    if "memory_allocated_mib" in grid.outlines and "memory_peak_mib" in grid.outlines:
        yield _per_rank("Memory", "MiB", grid.outlines["memory_peak_mib"], "Each step's peak on the GPU. ")
    elif name := next((name for name in MEMORY_FIELDS if name in grid.outlines), None):
        words = "Allocated on the GPU. " if "allocated" in name else "Resident in each rank's process. "
        yield _per_rank("Memory", "MiB", grid.outlines[name], words)


def _per_rank(title: str, unit: str, outline: Outline, caption: str) -> Chart:
    steps, size, highest, ranks = outline.steps, outline.bin_size, outline.highest, len(outline.means)
    if ranks <= MOST_LINES:
        traces = [
            line(f"rank {rank}", steps, highest[rank], c) for rank, c in zip(range(ranks), colours(), strict=False)
        ]
    else:
        low = skipping_gaps(numpy.nanmin, outline.lowest, 0)
        high = skipping_gaps(numpy.nanmax, highest, 0)
        top = int(numpy.nanargmax(outline.means))
        band = {"mode": "lines", "fill": "tonexty", "fillcolor": "rgba(47, 111, 191, 0.18)"}
        traces = [
            line("lowest", steps, low, BLUE, width=0) | {"mode": "lines", "showlegend": False},
            line(f"all {ranks:,} ranks", steps, high, BLUE, width=0) | band,
            line("median", steps, skipping_gaps(numpy.nanmedian, highest, 0), BLUE),
            line(f"rank {top}", steps, highest[top], RED, width=1.2),
        ]
        caption += f"The band holds all ranks. Rank {top} is the highest on average."
    caption += f" A point is the highest of {size} steps." if size > 1 else ""
    y = axis(unit, range=[0, 1.1 * float(numpy.nanmax(highest)) or 1])
    return Chart(title, caption, traces, {"xaxis": step_axis(steps), "yaxis": y, "hovermode": "x unified"})


def _waiting_map(grid: StepGrid, waiting: Grid) -> Chart:
    step_ms = float(numpy.nanmedian(grid.fields["step_time_ms"]))
    known = ~numpy.isnan(waiting).all(axis=0)
    steps, waiting = numpy.array(grid.steps)[known].tolist(), waiting[:, known]
    columns, rows = bin_size(len(steps), MOST_COLUMNS), bin_size(len(waiting), _MOST_MAP_ROWS)
    cells = binned(binned(waiting, columns).T, rows, numpy.nanmin).T  # the least, so that one late rank stays visible
    firsts = range(0, len(waiting), rows)
    names = [f"ranks {r}-{min(r + rows, len(waiting)) - 1}" if rows > 1 else f"rank {r}" for r in firsts]
    trace = {"type": "heatmap", "x": steps[::columns], "y": names, "z": figures(cells), "colorscale": _WAIT_COLOURS}
    trace |= {"zmin": 0, "zmax": max(float(numpy.nanpercentile(cells, 99)), _NOTABLE * step_ms), "hoverongaps": False}
    trace |= {"colorbar": {"title": {"text": "ms"}, "thickness": 10, "outlinewidth": 0}}
    trace |= {"hovertemplate": "%{y}, step %{x}: %{z} ms<extra></extra>"}

    means = skipping_gaps(numpy.nanmean, waiting, 1)
    least = int(numpy.nanargmin(means))
    others = float(numpy.nanmedian(numpy.delete(means, least)))
    caption = f"A typical rank waits {others:,.1f} ms a step. A pale row among dark ones is whom the others wait for"
    stands_out = others - means[least] > _NOTABLE / 2 * step_ms
    caption += f": rank {least}, which waits {means[least]:,.1f} ms." if stands_out else "."
    caption += f" A row is the least of {rows} ranks." if rows > 1 else ""
    caption += f" A column is the mean of {columns} steps." if columns > 1 else ""
    caption += _coverage(grid, steps)
    every = bin_size(len(names), 8)
    y = {"type": "category", "autorange": "reversed", "showgrid": False}
    y |= {"tickvals": names[::every], "ticktext": [f"rank {first}" for first in firsts[::every]]}
    layout = {"xaxis": step_axis(steps), "yaxis": y, "showlegend": False, "plot_bgcolor": "#e9ecf1"}
    return Chart("Waiting for peers", caption, [trace], layout)


def _coverage(grid: StepGrid, steps: list[int]) -> str:
    return f" This covers {len(steps):,} of {grid.step_count:,} steps." if len(steps) < grid.step_count else ""


def _phases(grid: StepGrid) -> str:
    timed = {phase: grid.fields.get(f"{phase}_ms") for phase in ("forward", "backward", "optimizer")}
    means = [f"{phase} {numpy.nanmean(times):,.1f} ms" for phase, times in timed.items() if times is not None]
    return f" By phase, with the waits in each: {', '.join(means)}." if means else ""


def _splits(grid: StepGrid) -> Iterator[Chart]:
    parts = numpy.array(list(grid.parts.values()))  # [part, rank, step]
    parts[:, numpy.isnan(parts).any(axis=0)] = numpy.nan
    known = ~numpy.isnan(parts[0]).all(axis=0)
    steps, parts = numpy.array(grid.steps)[known].tolist(), parts[:, :, known]
    by_step, by_rank = (skipping_gaps(numpy.nanmean, parts, over) for over in (1, 2))
    if not (total := by_step.sum()):
        return

    def bars(lengths: NDArray[Any], places: list[int], along: str) -> list[Trace]:
        across, orientation = ("x", "v") if along == "y" else ("y", "h")
        return [
            {"type": "bar", "name": name, along: figures(values), across: places, "orientation": orientation}
            | {"marker": {"color": _PART_COLOURS.get(name, BLUE if "compute" in name else PURPLE)}}
            | {"hovertemplate": f"{name}: %{{{along}}} ms<extra></extra>"}
            for name, values in zip(grid.parts, lengths, strict=True)
        ]

    size, stacked = bin_size(len(steps), _MOST_BARS), {"barmode": "stack", "bargap": 0.15}
    shares = ", ".join(f"{name} {row.sum() / total:.0%}" for name, row in zip(grid.parts, by_step, strict=True))
    caption = f"The mean over the ranks: {shares}." + (f" A bar is the mean of {size} steps." if size > 1 else "")
    caption += _phases(grid) + _coverage(grid, steps)
    layout = {"xaxis": step_axis(steps), "yaxis": axis("ms"), "hovermode": "x unified", **stacked}
    yield Chart("Where each step goes", caption, bars(binned(by_step, size), steps[::size], "y"), layout)

    ranks = [rank for rank in range(by_rank.shape[1]) if not numpy.isnan(by_rank[0, rank])]
    if len(ranks) < 2:
        return
    names, lengths, caption = [f"rank {rank}" for rank in ranks], by_rank[:, ranks], "The mean over the steps."
    if len(ranks) > _MOST_RANK_BARS:
        own = sum(row for name, row in zip(grid.parts, lengths, strict=True) if name == "input" or "compute" in name)
        order = numpy.argsort(-own, kind="stable")
        picks = [*order[:6], order[len(order) // 2], *order[-2:]]
        names, lengths = [names[pick] for pick in picks], lengths[:, picks]
        names[6] += " (median)"
        caption += (
            f" Of {number(len(ranks))} ranks, the six with the most work of their own, the median, and the least."
        )
    layout = {"xaxis": axis("ms"), "yaxis": rows_axis(names), **stacked, "bargap": 0.3}
    yield Chart("Where each rank's time goes", caption, bars(lengths, list(range(len(names))), "x"), layout)
