"""One step's gradient buckets on a timeline, against the backward pass that they should hide behind."""

from collections import defaultdict

import numpy

from ddp_lab.analysis.report.chart import (
    BLUE,
    GREEN,
    INK,
    PURPLE,
    Chart,
    axis,
    bin_size,
    figures,
    rows_axis,
    size_phrase,
    upright,
)
from ddp_lab.analysis.runs import Run
from ddp_lab.analysis.step_grid import StepGrid
from ddp_lab.core.phrases import counted, number
from ddp_lab.core.runs.bucket_log import read_reductions

_HIDDEN, _EXPOSED = "hidden", "exposed"
_COLOURS = {"input": GREEN, "forward": "#93b7e4", _HIDDEN: "#cdbbea", _EXPOSED: PURPLE}
_MOST_ROW_NAMES = 12


def bucket_chart(run: Run, grid: StepGrid) -> Chart | None:
    """Of the step with the median time, on the rank that waits least: the others' all-reduces include waiting."""
    warmup = run.config.get("warmup_steps")
    times = grid.fields["step_time_ms"]
    known = numpy.flatnonzero(~numpy.isnan(times).any(axis=0))
    if not known.size or not isinstance(warmup, int):
        return None
    column = known[numpy.argsort(times[:, known].max(axis=0))[known.size // 2]]
    rank = 0 if grid.waiting is None else int(numpy.nan_to_num(grid.waiting[:, column], nan=numpy.inf).argmin())
    if not (reductions := read_reductions(run.folder.rank(rank), grid.steps[column] - warmup)):
        return None

    input_ms, forward_ms = (
        float(numpy.nan_to_num(grid.fields[name][rank, column])) if name in grid.fields else 0.0
        for name in ("input_ms", "forward_ms")
    )
    ends = [reduction.ready_ms for reduction in reductions if reduction.is_last] or [reductions[-1].ready_ms]
    spans: dict[str, list[tuple[int, float, float]]] = defaultdict(list)  # row, from, to
    spans["input"].append((0, 0.0, input_ms))
    if run.config.get("grad_accum") == 1:
        spans["forward"].append((0, input_ms, input_ms + forward_ms))
        spans["backward"].append((0, input_ms + forward_ms, ends[-1]))
    else:  # they take turns, at moments that are not logged
        spans["forward and backward"].append((0, input_ms, ends[-1]))
    sizes = {reduction.bucket: reduction.size_bytes for reduction in sorted(reductions)}
    rows = {bucket: row for row, bucket in enumerate(sizes, start=1)}
    for bucket, _, _, ready_ms, done_ms in reductions:
        end = next((end for end in ends if end >= ready_ms), ready_ms)
        spans[_HIDDEN] += [(rows[bucket], ready_ms, min(done_ms, end))] if ready_ms < end else []
        spans[_EXPOSED] += [(rows[bucket], end, done_ms)] if done_ms > end else []

    traces = [
        {"type": "bar", "orientation": "h", "name": name, "marker": {"color": _COLOURS.get(name, BLUE)}}
        | {"y": [row for row, _, _ in found], "base": figures([begin for _, begin, _ in found])}
        | {"x": figures([max(0.0, end - begin) for _, begin, end in found])}
        | {
            "hovertext": [f"{name}: {number(begin)} to {number(end)} ms" for _, begin, end in found],
            "hoverinfo": "text",
        }
        for name, found in spans.items()
        if found
    ]
    y = rows_axis(["compute", *(f"bucket {bucket}, {size_phrase(size)}" for bucket, size in sizes.items())])
    every = bin_size(len(sizes) + 1, _MOST_ROW_NAMES)
    y |= {"tickvals": y["tickvals"][::every], "ticktext": y["ticktext"][::every]}
    marks = [upright(end, INK, "dot") for end in ends]
    exposed_ms = max(reduction.done_ms for reduction in reductions) - ends[-1]
    caption = (
        f"The all-reduces of {counted(len(sizes), 'bucket')} in step {grid.steps[column]}, a typical one, "
        f"on rank {rank}. Backward ends at the dotted line, and communication {exposed_ms:,.1f} ms later."
    )
    layout = {"xaxis": axis("ms since the step began"), "yaxis": y, "barmode": "overlay", "shapes": marks}
    return Chart("Buckets against backward", caption, traces, layout)
