"""A comparison as tables for people, and as records for programs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_lab.analysis.compare import remarks
from ddp_lab.analysis.compare.answer import answer
from ddp_lab.analysis.compare.comparison import Comparison, Entry, Judgement
from ddp_lab.analysis.compare.gate import Decision
from ddp_lab.analysis.compare.intervals import typical
from ddp_lab.core.phrases import name_some, number

Row = dict[str, str | None]
_BUCKET_KEYS = {"bucket_cap_mb", "comm_hook", "find_unused_parameters", "static_graph", "no_sync", "backend"}
_MEMORY_KEYS = ("strategy", "world_size", "precision")


@dataclass(frozen=True)
class Table:
    title: str | None
    columns: list[str]
    numeric: list[str]  # those to align right
    rows: list[Row]


def tables(comparison: Comparison, *, narrow: bool = False, brief: bool = False) -> list[Table]:
    """First one for each judged metric, with a row a group. Without intervals it has room for the other metrics.

    `brief` leaves out those of the others that do not bear on what differs.
    """
    entries, apart = comparison.entries, narrow or brief or comparison.comparisons > 0
    heads, shown = _heads(comparison), _telling(comparison) if brief else comparison.other_metrics
    others = [{name: _figure(typical(entry.group.values(name))) for name in shown} for entry in entries]
    is_plain_race = brief and comparison.race and all(run.status == "passed" for run in comparison.runs)
    found = []
    for metric in comparison.metrics:
        judgements = [entry.judgement_of(metric) for entry in entries]
        has_verdict = len(entries) > 1 and any(judgement.runs for judgement in judgements if judgement)
        has_verdict &= not (brief and comparison.is_one_sweep and len(comparison.runs) == len(entries))
        rows = [
            head
            | ({"runs": str(judgement.runs)} if is_plain_race else {"status": entry.group.status})
            | _judged(judgement, has_verdict)
            | ({"varies": None} if is_plain_race else {})
            | ({} if apart else other)
            for judgement, entry, head, other in zip(judgements, entries, heads, others, strict=True)
            if judgement
        ]
        found.append(_table(None, rows, [*heads[0], "status", "verdict"]))
    if apart and shown:
        found.append(_table("Other metrics", [head | row for head, row in zip(heads, others, strict=True)], heads[0]))
    if scaled := [_scaled(entry) for entry in entries if entry.scaling]:
        found.append(_table("Scaling", scaled, ["group", "measured by"]))
    groups = [entry.group for entry in entries]
    if "group" in heads[0]:
        unnamed = [key for key in comparison.keys if key not in comparison.naming_keys]
        found += _differences("The configs also differ", unnamed, {group.label: group.config for group in groups})
    environments = {group.label: group.environment for group in groups}
    return found + _differences("The environments differ", comparison.environment, environments)


def record(comparison: Comparison, decision: Decision | None) -> dict[str, Any]:
    gate = None
    if decision:
        gate = {"outcome": decision.outcome, "reasons": decision.reasons, "more_repeats": decision.more_repeats}
    return {
        "groups": [_group_record(comparison, entry) for entry in comparison.entries],
        "answer": answer(comparison),
        "gate": gate,
        "gate_percent": comparison.question.gate_percent,
        "comparisons": comparison.comparisons,
        "warnings": comparison.warnings + remarks.cautions(comparison),
        "notes": remarks.notes(comparison),
    }


def flat_records(comparison: Comparison) -> list[dict[str, Any]]:
    """A row a group and judged metric, with the same keys in each."""
    rows = []
    for entry in comparison.entries:
        group, loss = entry.group, entry.loss
        for judgement in entry.judgements:
            judged = _judgement_record(judgement)
            low, high = judged.pop("ci_percent") or (None, None)
            rows.append(
                {"label": group.label}
                | {key: group.facts.get(key) for key in (*comparison.keys, *comparison.environment) if key != "label"}
                | {"status": group.status, "metric": judgement.metric.name, **judged}
                | {"ci_low_percent": low, "ci_high_percent": high}
                | {"baseline": entry.baseline.label if entry.baseline else None}
                | {"loss_agrees": loss and loss.agrees, "loss_parts_at_step": loss and loss.parts_at_step}
                | {"scaling_efficiency_percent": entry.scaling and entry.scaling.efficiency_percent}
                | {name: typical(group.values(name)) for name in comparison.other_metrics}
                | {"finding": next(filter(None, map(remarks.trouble, group.runs)), None)}
            )
    return rows


def _telling(comparison: Comparison) -> list[str]:
    """Throughput beside a rank's memory, and more only where the groups differ in what it measures."""
    known, left_out = comparison.other_metrics, {"step_time_ms_p95"}
    if "tokens_per_s" in known:
        left_out.add("samples_per_s")
    if not _BUCKET_KEYS & {*comparison.keys}:
        left_out |= {"bucket_count", "comm_exposed_ms_median"}
    if not any(key.startswith(_MEMORY_KEYS) for key in comparison.keys):
        left_out.add("model_state_mib")
    if all(entry.loss is None or entry.loss.agrees for entry in comparison.entries):
        left_out.add("loss_mean")
    return [name for name in known if name not in {*left_out, "comm_hidden_ms_median"}]


def _heads(comparison: Comparison) -> list[Row]:
    """The cells that say which group each row is."""
    groups = [entry.group for entry in comparison.entries]
    if comparison.question.baseline or any(len(group.runs) > 1 for group in groups):
        return [{"group": group.label} for group in groups]
    return [{"run": group.runs[0].name, **{key: group.config.get(key) for key in comparison.keys}} for group in groups]


def _judged(judgement: Judgement, has_verdict: bool) -> Row:
    moved, variation = judgement.change, judgement.variation_percent
    return {
        judgement.metric.name: _figure(judgement.value),
        "varies": None if variation is None else f"{variation:.1f}%",
        "change": remarks.signed(moved.percent) if moved else None,
        "interval": remarks.span(moved.interval) if moved and moved.interval else None,
        "verdict": judgement.verdict if has_verdict else None,
    }


def _scaled(entry: Entry) -> Row:
    scaling = entry.scaling
    assert scaling is not None
    return {
        "group": entry.group.label,
        "ranks": number(scaling.world_size),
        "efficiency": f"{scaling.efficiency_percent:.1f}%",
        "interval": "{:.1f}% to {:.1f}%".format(*scaling.interval) if scaling.interval else None,
        "measured by": scaling.metric,
    }


def _differences(title: str, names: Sequence[str], facts: Mapping[str, Mapping[str, str]]) -> list[Table]:
    """`facts` are by the groups' names. Groups that have the same share a row."""
    alike = defaultdict(list)
    for group, values in facts.items():
        if values:
            alike[tuple(map(values.get, names))].append(group)
    rows: list[Row] = [
        {"of": name_some(groups, 1)} | dict(zip(names, values, strict=True)) for values, groups in alike.items()
    ]
    return [_table(title, rows, rows[0])] if names else []


def _table(title: str | None, rows: Sequence[Row], textual: Iterable[str]) -> Table:
    """Without the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    left = set(textual)
    return Table(title, columns, [name for name in columns if name not in left], list(rows))


def _figure(value: float | None) -> str | None:
    return None if value is None else number(value)


def _judgement_record(judgement: Judgement) -> dict[str, Any]:
    moved = judgement.change
    return {
        "runs": judgement.runs,
        "value": judgement.value,
        "variation_percent": judgement.variation_percent,
        "verdict": judgement.verdict,
        "change_percent": moved.percent if moved else None,
        "ci_percent": moved.interval if moved else None,
    }


def _group_record(comparison: Comparison, entry: Entry) -> dict[str, Any]:
    group, loss, scaling = entry.group, entry.loss, entry.scaling
    return {
        "label": group.label,
        "metric": entry.judgements[0].metric.name,
        **_judgement_record(entry.judgements[0]),
        "baseline": entry.baseline.label if entry.baseline else None,
        "config": {key: group.runs[0].config.get(key) for key in comparison.keys},
        "environment": {name: group.environment.get(name) for name in comparison.environment},
        "metrics": {judgement.metric.name: _judgement_record(judgement) for judgement in entry.judgements},
        "loss": loss and {"agrees": loss.agrees, **vars(loss)},
        "scaling_efficiency_percent": scaling and scaling.efficiency_percent,
        "scaling_ci_percent": scaling and scaling.interval,
        "folders": [
            {"path": str(run.folder.path), "status": run.status, "finding": remarks.trouble(run)} for run in group.runs
        ],
    }
