"""Puts the report together: one file that holds its styles, its data and plotly.js."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from ddp_lab.analysis.compare import remarks
from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.gate import decide
from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.tabulation import tables
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.report.chart import Chart
from ddp_lab.analysis.report.curve_charts import bandwidth_charts, logged_charts, loss_charts
from ddp_lab.analysis.report.group_charts import comparison_charts
from ddp_lab.analysis.report.matrices import scorecards
from ddp_lab.analysis.report.run_charts import run_charts
from ddp_lab.analysis.report.verdict import cards, headline
from ddp_lab.analysis.runs import Run
from ddp_lab.core import VERSION
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted, name_some, number, ranks_phrase
from ddp_lab.core.runs.files import to_json

_MOST_DETAILED_RUNS, _MOST_DETAILED_RANKS = 16, 2048  # of all those runs together: journals take long to read


@dataclass(frozen=True)
class Detail:
    run: Run
    group: Group
    charts: list[Chart]


def render(comparison: Comparison) -> str:
    runs, groups = comparison.runs, [entry.group for entry in comparison.entries]
    matrices, decision = list(scorecards(runs)), decide(comparison)
    details, warnings = [], comparison.warnings + remarks.cautions(comparison)
    for run, group in _worth_a_look(comparison):
        try:
            details.append(Detail(run, group, list(run_charts(run))))
        except (InvalidInput, OSError, TypeError, ValueError) as error:
            warnings.append(f"The steps of {run.folder.path} cannot be drawn, since its files are damaged: {error}")
    # The jobs of a drill or a conformance sweep are no rivals: their times and losses are not compared.
    is_checklist = sum(card.runs for card in matrices) >= len(runs) and not (comparison.comparisons or decision)
    is_compared = not is_checklist and (len(runs) > 1 or len(groups) > 1)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ddp_lab.analysis.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": counted, "some": name_some, "number": number, "ranks": ranks_phrase}
    templates.filters["figure"] = _figure
    return templates.get_template("page.html").render(
        comparison=comparison,
        runs=runs,
        headline=headline(comparison, decision, matrices),
        cards=cards(runs),
        tables=tables(comparison, narrow=True) if is_compared else [],
        comparison_charts=list(comparison_charts(comparison)) if is_compared else [],
        warnings=warnings,
        notes=remarks.notes(comparison, advice=decision is None),
        method=remarks.method(comparison),
        details=details,
        loss_charts=[] if is_checklist and len(runs) > 1 else [*loss_charts(comparison), *logged_charts(groups)],
        loss_remarks=remarks.loss_remarks(comparison),
        bandwidth_charts=list(bandwidth_charts(groups)),
        matrices=matrices,
        version=VERSION,
        plotly=Markup(get_plotlyjs()),
    )


def _worth_a_look(comparison: Comparison) -> Iterator[tuple[Run, Group]]:
    """Of each group, a run that went wrong and the run with the median value. Trouble comes first."""
    picks = {}

    def value(metric: str, run: Run) -> float:
        return run.result.metrics.get(metric, 0.0) if run.result else 0.0

    for entry in comparison.entries:
        group, judgement = entry.group, entry.judgements[0]
        by_value = sorted(group.passed, key=functools.partial(value, judgement.metric.name))
        if broken := next((run for run in group.runs if run.status in ("failed", "unfinished")), None):
            picks[broken.name] = (0, broken, group)
        if candidates := by_value or [run for run in group.runs if run.status in ("interrupted", "inconclusive")]:
            middle = candidates[len(candidates) // 2]
            picks[middle.name] = (1 if judgement.verdict == "worse" else 2, middle, group)
    ordered = sorted(picks.values(), key=lambda pick: pick[0])[:_MOST_DETAILED_RUNS]
    ranks_before = itertools.accumulate((run.config["world_size"] for _, run, _ in ordered), initial=0)
    for (_, run, group), ranks in zip(ordered, ranks_before, strict=False):
        if ranks < _MOST_DETAILED_RANKS:
            yield run, group


def _figure(chart: Chart) -> Markup:
    """JSON for a script element, which any `<` could end."""
    return Markup(to_json({"data": chart.traces, "layout": chart.layout}).replace("<", "\\u003c"))


def _shown(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(printable, value.split("\n")))
    return value
