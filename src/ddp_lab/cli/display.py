"""What the terminal shows. Users' text is always wrapped in Text, so that rich reads no markup in it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ddp_lab.analysis.comparison import compare
from ddp_lab.analysis.runs import read_runs
from ddp_lab.launchers.base import Launch
from ddp_lab.phrases import counted, number, ranks_phrase, step_line
from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.records import Finding, Result
from ddp_lab.secrets import Secrets

_COLOURS = {"passed": "green", "failed": "red", "error": "red"}
_MARKS = {True: ("ok", "green"), False: ("FAILED", "red"), None: ("not run", "yellow")}
_PLAIN_LINE_EVERY_S = 5.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # nobody reads on, but the job's results are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display:
    def __init__(self, stderr: bool = False) -> None:
        self._console = _Console(highlight=False, stderr=stderr)
        self._shown: list[Finding] = []
        if not self._console.is_terminal:
            self._console.width = 10_000  # a file or a pipe gets whole lines

    def announce(self, index: int, count: int, name: str) -> None:
        name = " ".join(Secrets(os.environ).hide(name.split(" ")))
        self._line(f"[{index + 1}/{count}] {name}", "bold")

    @contextmanager
    def progress(self, launch: Launch) -> Iterator[Callable[[], None]]:
        """Yields a function to call often: one live line on a terminal, and a plain line now and then elsewhere."""
        self._shown = []
        if launch.program:  # the terminal is the script's
            yield lambda: None
            return
        steps, total = launch.folder.rank(0).follow_steps(), launch.job.total_steps
        every = launch.job.workload.arguments.get("log_every")
        if self._console.is_terminal:
            spinner = Spinner("dots", Text(f"starting {counted(launch.job.world_size, 'rank')}"))
            with Live(spinner, console=self._console, transient=True, auto_refresh=False) as live:

                def refresh() -> None:
                    if lines := steps.read():
                        spinner.update(text=Text(step_line(lines[-1], total)[: self._console.width - 3]))
                    live.refresh()

                yield refresh
            return

        due = 0.0

        def print_lines() -> None:
            nonlocal due
            for line in steps.read():
                done = line["step"] + 1
                if done in (1, total) or (done % int(every) == 0 if every else time.monotonic() >= due):
                    self._line(step_line(line, total))
                    due = time.monotonic() + _PLAIN_LINE_EVERY_S

        yield print_lines
        print_lines()

    def summary(self, result: Result, folder: RunFolder) -> None:
        where = ", ".join(filter(None, (result.device, result.backend, result.precision, result.launcher)))
        status = Text(result.status.upper(), f"bold {_COLOURS.get(result.status, 'yellow')}")
        self._print(Text.assemble(status, f"  {result.workload} on {counted(result.world_size, 'rank')} ({where})"))
        facts = [(name, str(value)) for name, value in result.info.items()]
        facts += [(name, number(value)) for name, value in result.metrics.items()]
        self._pairs(facts)
        for check in result.checks:
            self._print(Text.assemble("  ", _MARKS[check.passed], f" {check.name}: {check.detail}"))
        for note in result.notes:
            self._line(f"  note: {note}")
        if result.error:
            self._line(f"error: {result.error}", "red")
        for finding in result.findings:
            self.finding(finding)
        if result.drill and result.drill["caught"]:
            seconds = result.drill["seconds_to_verdict"]
            self._line(
                f"Drill: fault={result.drill['fault']} was "
                + ("survived." if seconds is None else f"caught in {seconds} s."),
                "green",
            )
        self._line(f"Run folder: {_short(folder.path)}\n", "dim")

    def finding(self, finding: Finding) -> None:
        style = f"bold {_COLOURS.get(finding.severity, 'yellow')}"
        self._print(Text.assemble((f"{finding.severity}: {finding.kind}", style), f": {finding.message}"))
        if finding in self._shown:  # in full, while the job ran
            return
        self._shown.append(finding)
        for line in finding.evidence:
            self._line(f"    {line}")
        if finding.advice:
            self._line(f"  fix: {finding.advice}")

    def diagnosis(self, findings: Sequence[Finding], unrecorded: Sequence[int], has_ended: bool) -> None:
        for finding in findings:
            self.finding(finding)
        if not findings:
            self._line("No findings.", "green")
        if unrecorded:
            self._line(
                f"note: the journal of {ranks_phrase(unrecorded)} is missing or incomplete, so less can be said."
            )
        if not has_ended:
            self._line("note: the job is still running, or its supervisor was killed.")

    def scorecard(self, results: Sequence[Result]) -> None:
        words = {True: "yes", False: "NO", None: None}
        rows = [
            {
                "fault": drill["fault"],
                "status": result.status,
                "expected": drill["expected"],
                "found": drill["found"],
                "caught": words[drill["caught"]],
                "right rank": words[drill["right_rank"]],
                "seconds to verdict": drill["seconds_to_verdict"],
            }
            for result in results
            if (drill := result.drill)
        ]
        self._table(list(rows[0]), rows, numeric=["seconds to verdict"])
        self._line(f"{sum(row['caught'] == 'yes' for row in rows)} of {len(rows)} faults caught.", "bold")

    def comparison(self, *paths: str | Path, metrics: Sequence[str] | None = None) -> None:
        runs, warnings = read_runs(paths)
        for warning in warnings:
            Console(stderr=True).print(Text(f"warning: {warning}"), soft_wrap=True)
        comparison = compare(runs, metrics)
        self._table(comparison.columns, comparison.rows, comparison.metrics)
        for remark in comparison.remarks:
            self._line(remark)
        self._line(f"Compared: {' '.join(_short(Path(path)) for path in paths)}", "dim")

    def _table(self, columns: Sequence[str], rows: Sequence[dict[str, Any]], numeric: Sequence[str]) -> None:
        """Print a table uncut: a few rows become columns if they would not fit."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in columns:
            table.add_column(Text(name), justify="right" if name in numeric else "left")
        for row in rows:
            table.add_row(*(_cell(name, row[name]) for name in columns))
        unlimited = self._console.options.update_width(10_000)
        if self._console.measure(table, options=unlimited).maximum > self._console.width and len(rows) <= 6:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            table.add_column(columns[0])
            for row in rows:
                table.add_column(_cell(columns[0], row[columns[0]]), justify="right")
            for name in columns[1:]:
                table.add_row(Text(name), *(_cell(name, row[name]) for row in rows))
        table.width = self._console.measure(table, options=unlimited).maximum
        self._console.print(table, crop=False)

    def _pairs(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Names and values, in two columns where there is room."""
        half = (len(pairs) + 1) // 2
        columns = [pairs[:half], pairs[half:]]
        widths = [max((len(name) + len(value) + 2 for name, value in column), default=0) for column in columns]
        if sum(widths) + 8 > self._console.width:
            columns, widths = [pairs], [max(widths)]
        for row in range(len(columns[0])):
            line = Text()
            for column, width in zip(columns, widths, strict=True):
                if row < len(column):
                    name, value = column[row]
                    line.append(f"{'      ' if line else '  '}{name}", "dim").append(value.rjust(width - len(name)))
            self._print(line)

    def _line(self, text: str, style: str = "") -> None:
        self._print(Text(text, style))

    def _print(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)


def _cell(column: str, value: Any) -> Text:
    if isinstance(value, str):
        return Text(value, _COLOURS.get(value, "yellow") if column == "status" else "")
    return Text("-" if value is None else number(value))


def _short(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))
