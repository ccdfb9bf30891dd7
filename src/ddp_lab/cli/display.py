"""What the terminal shows of a job: its progress, findings and summary."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ddp_lab.cli.terminal import COLOURS, Terminal, short_path
from ddp_lab.core.phrases import counted, number, ranks_phrase, step_line
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Check, Coverage, Finding, Result
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.launchers.base import Launch

_MARKS = {True: ("ok", "green"), False: ("FAILED", "red"), None: ("not run", "yellow")}
_PLAIN_LINE_EVERY_S = 5.0


class Display(Terminal):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr)
        self._shown: list[Finding] = []

    def announce(self, index: int, count: int, name: str) -> None:
        name = " ".join(Secrets(os.environ).hide(name.split(" ")))
        self.line(f"[{index + 1}/{count}] {name}", "bold")

    @contextmanager
    def progress(self, launch: Launch) -> Iterator[Callable[[], None]]:
        """Yields a function to call often: one live line on a terminal, and a plain line now and then elsewhere."""
        if launch.program:  # the terminal is the script's
            yield lambda: None
            return
        steps, total = launch.folder.rank(0).follow_steps(), launch.job.total_steps
        every = launch.job.workload.arguments.get("log_every")
        if launch.job.compile:
            self.line("With compile=true the first step can take minutes.", "dim")
        if self.console.is_terminal:
            spinner = Spinner("dots", Text(f"starting {counted(launch.job.world_size, 'rank')}"))
            with Live(spinner, console=self.console, transient=True, auto_refresh=False) as live:

                def refresh() -> None:
                    if lines := steps.read():
                        spinner.update(text=Text(step_line(lines[-1], total)[: self.console.width - 3]))
                    live.refresh()

                yield refresh
            return

        due = 0.0

        def print_lines() -> None:
            nonlocal due
            for line in steps.read():
                done = line["step"] + 1
                if done in (1, total) or (done % int(every) == 0 if every else time.monotonic() >= due):
                    self.line(step_line(line, total))
                    due = time.monotonic() + _PLAIN_LINE_EVERY_S

        yield print_lines
        print_lines()

    @contextmanager
    def queued(self, launch: Launch, name: str) -> Iterator[Callable[[str], None]]:
        """As `progress`, for a job in a scheduler's hands. The function takes its state."""
        states = [""]
        with self.progress(launch) as on_tick:

            def on_state(state: str) -> None:
                if state != states[-1]:
                    states.append(state)
                    self.line(f"{name} is {state}.", "dim")
                on_tick()

            yield on_state

    def summary(self, result: Result, folder: RunFolder) -> None:
        precision = None if result.workload == "script" else result.precision  # a script chooses its own
        where = ", ".join(filter(None, (result.device, result.backend, precision, result.launcher)))
        status = Text(result.status.upper(), f"bold {COLOURS.get(result.status, 'yellow')}")
        self.print(Text.assemble(status, f"  {result.workload} on {counted(result.world_size, 'rank')} ({where})"))
        facts = [(name, str(value)) for name, value in result.info.items()]
        facts += [(name, number(value)) for name, value in result.metrics.items()]
        self.pairs(facts)
        for name, rows in result.tables.items():
            self.records(name, rows)
        for check in result.checks:
            self.check(check, indent="  ")
        if result.coverage:
            self.coverage(result.coverage, indent="  ")
        for note in result.notes:
            self.line(f"  note: {note}")
        if result.error:
            self.line(f"error: {result.error}", "red")
        for finding in result.findings:
            self.finding(finding)
        if result.drill and result.drill["caught"]:
            seconds = result.drill["seconds_to_verdict"]
            self.line(
                f"Drill: fault={result.drill['fault']} was "
                + ("survived." if seconds is None else f"caught in {seconds} s."),
                "green",
            )
        self.line(f"Run folder: {short_path(folder.path)}\n", "dim")
        self._shown = []

    def check(self, check: Check, indent: str = "") -> None:
        mark = ("KNOWN BUG", "red") if check.known_bug else _MARKS[check.passed]
        self.print(Text.assemble(indent, mark, f" {check.name}: {check.detail}"))

    def coverage(self, coverage: Coverage, indent: str = "") -> None:
        self.line(f"{indent}{coverage}")

    def finding(self, finding: Finding) -> None:
        style = f"bold {COLOURS.get(finding.severity, 'yellow')}"
        self.print(Text.assemble((f"{finding.severity}: {finding.kind}", style), f": {finding.message}"))
        if finding in self._shown:  # in full, while the job ran
            return
        self._shown.append(finding)
        for line in finding.evidence:
            self.line(f"    {line}")
        if finding.advice:
            self.line(f"  fix: {finding.advice}")

    def diagnosis(self, findings: Sequence[Finding], unrecorded: Sequence[int], has_ended: bool) -> None:
        for finding in findings:
            self.finding(finding)
        if not findings:
            self.line("No findings.", "green")
        if unrecorded:
            self.line(f"note: the journal of {ranks_phrase(unrecorded)} is missing or incomplete, so less can be said.")
        if not has_ended:
            self.line("note: the job is still running, or its supervisor was killed.")
