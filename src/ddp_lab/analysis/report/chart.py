"""A plotly.js figure as plain data, and what all of the page's figures share."""

import html
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
from numpy.typing import ArrayLike, NDArray

from ddp_lab.analysis.plain_text import printable

Trace = dict[str, Any]

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#2f6fbf", "#e8912d", "#2a8a57", "#cf3f3f", "#8760c4", "#7a8594"
INK = "#1c2430"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, "#27a3b5", "#9a6a45", "#d465a8")
MOST_LINES = len(PALETTE)
_LONGEST_LABEL = 48


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    traces: list[Trace]
    layout: dict[str, Any] = field(default_factory=dict)
    height: int = 290


def label(text: str) -> str:
    """Users' text for a legend or an axis, where plotly would read tags and templates."""
    text = printable(text)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 3]}…{text[-2 * _LONGEST_LABEL // 3 :]}"
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **options}


def step_axis(steps: Sequence[float]) -> dict[str, Any]:
    return axis("step", showgrid=False, **({"dtick": 1} if max(steps) - min(steps) < 8 else {}))


def rows_axis(names: Sequence[str]) -> dict[str, Any]:
    """Rows are placed by number, so that two of one name stay two."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name) for name in names]}
    return {**ticks, "range": [len(names) - 0.5, -0.5], "showgrid": False, "fixedrange": True}


def line(name: str, x: ArrayLike, y: ArrayLike, colour: str, **style: Any) -> Trace:
    mode = "lines+markers" if numpy.size(x) <= 16 else "lines"
    look = {"mode": mode, "line": {"color": colour, "width": 1.8, **style}, "marker": {"size": 4}}
    return {"type": "scatter", "name": label(name), "x": numpy.asarray(x).tolist(), "y": figures(y), **look}


def upright(x: float | None, colour: str, dash: str = "solid") -> dict[str, Any]:
    style = {"color": colour, "width": 1, "dash": dash}
    return {"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": style, "layer": "below"}


def size_phrase(size_bytes: float) -> str:
    units = [(unit, 2**power) for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10))]
    unit, scale = next((pair for pair in units if size_bytes >= pair[1]), ("B", 1))
    return f"{round(size_bytes / scale, 1):g} {unit}"


def colours() -> Iterator[str]:
    return itertools.cycle(PALETTE)


def figures(values: ArrayLike) -> list[Any]:
    """Five digits keep the page small. NaN becomes null, and so a gap, when the page is written."""
    array = numpy.asarray(values, dtype=float)
    return [figures(row) for row in array] if array.ndim > 1 else [float(f"{value:.5g}") for value in array]


def skipping_gaps(reduce: Callable[..., Any], values: NDArray[Any], axis: int) -> NDArray[Any]:
    """`reduce` is one of NumPy's nan functions, which warn of a slice that has nothing else."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return reduce(values, axis=axis)


def bin_size(count: int, most: int) -> int:
    return -(-count // most)


def binned(values: NDArray[Any], size: int, reduce: Callable[..., Any] = numpy.nanmean) -> NDArray[Any]:
    """Along the last axis."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)]
    padded = numpy.pad(values.astype(float), padding, constant_values=numpy.nan)
    return skipping_gaps(reduce, padded.reshape(*values.shape[:-1], -1, size), -1)
