"""A verification's error by parameter and update, against the rounding noise."""

import math
from collections.abc import Iterator

from ddp_lab.analysis.report.chart import GREEN, ORANGE, RED, Chart, axis, figures, rows_axis
from ddp_lab.analysis.verify.differences import of_gradients
from ddp_lab.analysis.verify.sides import read_side
from ddp_lab.core.agreement import percent
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.sketches import CONTROLS, REFERENCE

_MOST_ROWS = 40
_DECADES = 2  # either side of the limit
_COLOURS = [[0, GREEN], [0.5, "#e9f3ec"], [0.5, ORANGE], [1, RED]]


def verify_charts(folder: RunFolder) -> Iterator[Chart]:
    """None unless the folder holds a job, its reference and a control."""
    folders = [folder, *(RunFolder(folder.path / name) for name in (REFERENCE, *CONTROLS))]
    sides = [read_side(each, result.world_size) for each in folders if (result := each.read_result())]
    if len(sides) < 3 or not (updates := of_gradients(sides[0], sides[1], sides[2:])):
        return
    ratios = [{name: error / each.limits[name] for name, error in each.errors.items()} for each in updates]
    names = list(dict.fromkeys(name for update in ratios for name in update))
    worst = set(sorted(names, key=lambda name: [-update.get(name, 0.0) for update in ratios])[:_MOST_ROWS])
    shown = [name for name in names if name in worst]
    cells = [[_decades(update[name]) if name in update else math.nan for update in ratios] for name in shown]
    texts = [
        [f"{percent(u.errors[name])}, limit {percent(u.limits[name])}" if name in u.errors else "" for u in updates]
        for name in shown
    ]
    ticks = {"tickvals": [-2, -1, 0, 1, 2], "ticktext": ["1/100", "1/10", "limit", "10 times", "100 times"]}
    trace = {"type": "heatmap", "z": figures(cells), "text": texts, "colorscale": _COLOURS, "xgap": 1, "ygap": 1}
    trace |= {"zmin": -_DECADES, "zmax": _DECADES, "colorbar": {"thickness": 10, "outlinewidth": 0, **ticks}}
    trace |= {"hoverongaps": False, "hovertemplate": "update %{x}: %{text}<extra></extra>"}
    caption = (
        "How far each gradient is from the reference's, as a multiple of what rounding explains. Green agrees. "
        "After the first difference the weights part, so later updates differ too."
    )
    caption += f" Shown are the worst {len(shown)} of {len(names)} parameters." if len(shown) < len(names) else ""
    layout = {"xaxis": axis("update", dtick=1, showgrid=False), "yaxis": rows_axis(shown)}
    yield Chart("Gradient error against the noise", caption, [trace], layout, height=120 + 16 * len(shown))


def _decades(ratio: float) -> float:
    return math.log10(min(max(ratio, 10.0**-_DECADES), 10.0**_DECADES))
