"""What `tune` prints at its end."""

import math
from typing import Any

from ddp_lab.analysis.compare.intervals import PairedChange
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.tuning.choice import AS_GOOD_PERCENT, Size
from ddp_lab.analysis.tuning.outcome import Outcome, cap_text
from ddp_lab.analysis.tuning.prediction import Projection
from ddp_lab.cli.terminal import Terminal
from ddp_lab.core.phrases import counted, number

_MOST_ADVISED_REPEATS = 50


def show(outcome: Outcome, terminal: Terminal) -> None:
    network, default = outcome.predictor.network, outcome.sizes[0]
    facts = [f"{number(sum(default.prediction.bucket_bytes) / 2**20)} MiB of gradients"]
    facts.append(f"{counted(network.world_size, 'rank')} ({network.backend})")
    if network.link_gbit_s and max(cost.bytes for cost in network.costs) >= 2**20:  # less is all latency
        facts.append(f"all-reduce at {network.link_gbit_s:.3g} Gbit/s")
    terminal.line(printable(f"Step time by bucket size: {', '.join(facts)}"), "bold")
    _table(terminal, [_size_row(size, outcome) for size in sorted(outcome.sizes, key=_by_bucket_count)])
    if outcome.projections:
        terminal.line("\nProjection, not measured: the same work on each rank, over a ring all-reduce", "bold")
        _table(terminal, [_projection_row(projection) for projection in outcome.projections])
    terminal.line("")
    for note in outcome.notes:
        terminal.line(printable(f"note: {note}"))
    terminal.line(verdict(outcome), "bold green" if outcome.choice.verdict in ("faster", "as_good") else "bold yellow")


def verdict(outcome: Outcome) -> str:
    choice, default = outcome.choice, outcome.sizes[0]
    size, override = choice.size, outcome.override
    if choice.verdict == "faster":
        return f"Use {override}: {_gain(size)} than the default."
    if len(outcome.sizes) == 1:
        return "The default is as good: every size gives this model the same buckets."
    if choice.verdict == "as_good":
        return f"The default is as good: no size that was run is more than {AS_GOOD_PERCENT:g}% faster."
    if choice.verdict == "unconfirmed":
        if override is None:
            return "Not confirmed: the default is predicted to be as good."
        gain = 100 * (1 - size.prediction.step_time_ms / default.prediction.step_time_ms)
        return f"Not confirmed: {override} is predicted to be {gain:.1f}% faster than the default."
    seen = (
        f"{override} looks {_gain(size)} than the default"
        if override
        else "keep the default, as no size is shown to be faster"
    )
    noise = max((size.variation_percent or 0.0 for size in outcome.sizes), default=0.0)
    if not noise:
        return (
            f"Inconclusive: {seen}. One run says nothing of the noise, so leave out --repeats, or raise repeat_max_s."
        )
    way_out = "More steps or a quieter machine would steady them"
    if any(isinstance(size.change, PairedChange) for size in outcome.sizes):
        way_out = "The budget is spent: raise steps, repeat_max_rounds or repeat_max_s"
    elif choice.repeats and choice.repeats <= _MOST_ADVISED_REPEATS:
        way_out = f"About --repeats {choice.repeats} would decide"
    return f"Inconclusive: {seen}. Runs vary by up to {noise:.1f}%. {way_out}."


def _gain(size: Size) -> str:
    assert size.change is not None
    interval = f" (95% interval {-size.interval[1]:.1f} to {-size.interval[0]:.1f})" if size.interval else ""
    return f"{-size.change.percent:.1f}% faster{interval}"


def _by_bucket_count(size: Size) -> tuple[int, float]:
    return -len(size.prediction.bucket_bytes), size.prediction.bucket_cap_mb or math.inf


def _size_row(size: Size, outcome: Outcome) -> dict[str, Any]:
    name = cap_text(size.prediction.bucket_cap_mb)
    if size is outcome.sizes[0]:
        name += " (default)"
    change = f"{size.change.percent:+.1f}%" if size.change else None
    return {
        "bucket_cap_mb": name,
        "buckets": len(size.prediction.bucket_bytes),
        "predicted ms": size.prediction.step_time_ms,
        "measured ms": "failed" if size.failed else size.measured_ms,
        "error": None if size.error_percent is None else f"{size.error_percent:+.1f}%",
        "mean ms": size.mean_ms,
        "runs": size.runs or None,
        "vs default (95%)": f"{change} ({size.interval[0]:+.1f} to {size.interval[1]:+.1f})"
        if size.interval
        else change,
    }


def _projection_row(projection: Projection) -> dict[str, Any]:
    return {
        "world_size": projection.world_size,
        "link": "this one" if projection.link_gbit_s is None else f"{projection.link_gbit_s:g} Gbit/s",
        "default ms": projection.default.step_time_ms,
        "best bucket_cap_mb": cap_text(projection.best.bucket_cap_mb),
        "best ms": projection.best.step_time_ms,
    }


def _table(terminal: Terminal, rows: list[dict[str, Any]]) -> None:
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    terminal.table(columns, rows, numeric=columns)
