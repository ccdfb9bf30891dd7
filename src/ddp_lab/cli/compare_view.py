"""A comparison on the terminal, and as JSON, CSV and Markdown."""

import csv
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_lab.analysis.compare import remarks
from ddp_lab.analysis.compare.answer import answer
from ddp_lab.analysis.compare.comparison import Comparison
from ddp_lab.analysis.compare.gate import Decision
from ddp_lab.analysis.compare.tabulation import Table, flat_records, record, tables
from ddp_lab.analysis.plain_text import for_markdown, for_spreadsheet, printable
from ddp_lab.cli.terminal import COLOURS, Terminal, short_path
from ddp_lab.core.runs.files import to_json

_LIST_MARK = re.compile(r"^((?=[-+])|\d+(?=[.)] ))")  # would begin a list within a bullet


def show(comparison: Comparison, decision: Decision | None = None, terminal: Terminal | None = None) -> None:
    terminal = terminal or Terminal()
    warn_of_folders(comparison)
    for table in tables(comparison, brief=True):
        if table.title:
            terminal.line(table.title, "bold")
        head, *rows = ([printable(text) for text in line] for line in _cells(table))
        terminal.table(head, [dict(zip(head, row, strict=True)) for row in rows], list(map(printable, table.numeric)))
        terminal.line("")
    for text, style in _remarks(comparison, decision):
        terminal.line(printable(text), style)
    question = comparison.question
    folders, baseline = (" ".join(short_path(Path(p)) for p in side) for side in (question.folders, question.baseline))
    terminal.line(printable(f"Compared: {folders}" + (f" against {baseline}" if baseline else "")), "dim")
    if not decision and (sentence := answer(comparison)):
        terminal.line(printable(sentence), "bold")
    _show_decision(terminal, decision)


def warn_of_folders(comparison: Comparison) -> None:
    for warning in comparison.warnings:
        Terminal(stderr=True).line(printable(f"warning: {warning}"))


def _as_json(comparison: Comparison, decision: Decision | None) -> None:
    warn_of_folders(comparison)
    print(to_json(record(comparison, decision), indent=2))


def _as_csv(comparison: Comparison, decision: Decision | None) -> None:
    """Only rows go to stdout."""

    def cell(value: Any) -> Any:
        return for_spreadsheet(value) if isinstance(value, str) else value

    warn_of_folders(comparison)
    rows, aside = flat_records(comparison), Terminal(stderr=True)
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, line) for line in lines)
    for caution in remarks.cautions(comparison):
        aside.line(printable(f"warning: {caution}"), "yellow")
    _show_decision(aside, decision)


def _as_markdown(comparison: Comparison, decision: Decision | None) -> None:
    def bullet(text: str) -> str:
        return "- " + _LIST_MARK.sub(r"\1\\", for_markdown(text.strip()))

    warn_of_folders(comparison)
    blocks = []
    if decision:
        blocks += [[f"**Gate {decision.outcome}**"], list(map(bullet, remarks.some(decision.reasons)))]
    elif sentence := answer(comparison):
        blocks.append([f"**{for_markdown(sentence)}**"])
    for table in tables(comparison):
        blocks += [[f"**{table.title}**"]] if table.title else []
        head, *rows = ([for_markdown(text) for text in line] for line in _cells(table))
        rule = ["---:" if name in table.numeric else "---" for name in table.columns]
        blocks.append([f"| {' | '.join(line)} |" for line in (head, rule, *rows)])
    blocks.append([bullet(text) for text, _ in _remarks(comparison, decision)])
    print("\n\n".join("\n".join(block) for block in blocks if block))


FORMATS: dict[str, Callable[[Comparison, Decision | None], None]] = {
    "table": show,
    "json": _as_json,
    "csv": _as_csv,
    "markdown": _as_markdown,
}


def _remarks(comparison: Comparison, decision: Decision | None) -> list[tuple[str, str]]:
    """Each with its style."""
    gate_advises = comparison.question.gate is not None and decision is not None and decision.outcome == "undecided"
    # The answer says itself how to go on, but not why a setting dropped out.
    is_answered = not decision and answer(comparison) and not (comparison.race and not comparison.race.open_pairs)
    lines = [(text, "") for text in (*remarks.troubles(comparison), *remarks.loss_remarks(comparison))]
    lines += [(f"warning: {text}", "yellow") for text in remarks.cautions(comparison)]
    lines += [(f"note: {text}", "") for text in remarks.notes(comparison, advice=not (gate_advises or is_answered))]
    return lines + [(text, "dim") for text in [remarks.method(comparison)] if text]


def _show_decision(terminal: Terminal, decision: Decision | None) -> None:
    if decision:
        terminal.line(f"Gate {decision.outcome}", f"bold {COLOURS.get(decision.outcome, 'yellow')}")
        for reason in remarks.some(decision.reasons):
            terminal.line(printable(f"  {reason}"))


def _cells(table: Table) -> list[list[str]]:
    """The heading, then the rows."""
    return [
        table.columns,
        *(["-" if (text := row[name]) is None else text for name in table.columns] for row in table.rows),
    ]
