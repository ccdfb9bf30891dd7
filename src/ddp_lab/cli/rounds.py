"""repeat=auto: runs a sweep's settings in rounds, until their comparison is decided or the budget is spent."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ddp_lab.analysis.compare.answer import still_open
from ddp_lab.analysis.compare.comparison import Question, compare
from ddp_lab.analysis.compare.groups import changed_midway
from ddp_lab.cli.composer import Composer
from ddp_lab.cli.display import Display
from ddp_lab.cli.plan import Plan, plan
from ddp_lab.core.job import Job
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Finding, Result
from ddp_lab.launch.launchers.base import Launch


def plan_round(
    composer: Composer, config: DictConfig, number: int, *, is_paired: bool = True, sweep_started: float | None = None
) -> Plan:
    """The setting's job in that round."""
    config.repeat = number
    planned = plan(composer, config)
    origin = replace(planned.job.origin, paired=is_paired, sweep_started=sweep_started)
    return replace(planned, job=replace(planned.job, origin=origin))


def in_turn(settings: Sequence[int], number: int) -> Sequence[int]:
    """Every other round runs backwards, so that a steady drift favours no setting."""
    return settings[::-1] if number % 2 else settings


def further_rounds(
    path: Path, folders: Sequence[Path], budget: Job, started: float, display: Display
) -> Iterator[tuple[int, Sequence[int]]]:
    """After round 0, each next round's number and settings, which the caller runs into `path`.

    A setting is its index in `folders`, the runs of round 0. `started` is when that began, by time.monotonic.
    """
    index_of = {folder.resolve(): index for index, folder in enumerate(folders)}
    ended, last_runs, number = started, len(folders), 0
    while True:
        comparison = compare(Question([path]), read_losses=False)
        groups, race = [entry.group for entry in comparison.entries], comparison.race
        if race is None or changed_midway(groups):  # the answer says why
            return
        # A sweep that is continued goes on in its last round, which may have been cut short.
        number = number + 1 if number else max(1, *(int(run.config["repeat"]) for run in comparison.runs))
        # One index for each setting, though a sweeper may have tried it twice. An earlier start's may have none.
        paths = ((group, run.folder.path.resolve()) for group in groups for run in group.runs)
        ours = {group: index_of[folder] for group, folder in paths if folder in index_of}
        settings = sorted({ours[group] for pair in race.open_pairs if ours.keys() >= set(pair) for group in pair})
        if not settings:
            return
        now = time.monotonic()
        display.line(f"Round {number}, {now - started:.0f} s. Still open: {still_open(race)}")
        expected_s = (now - ended) * len(settings) / last_runs
        if number >= budget.repeat_max_rounds or now - started + expected_s > budget.repeat_max_s:
            return
        ended, last_runs = now, len(settings)
        yield number, in_turn(settings, number)


class Brief(Display):
    """For many runs of the same jobs. It says only what went wrong, and each kind of warning once."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr)
        self._warned: set[str] = set()

    def finding(self, finding: Finding) -> None:
        if finding.severity == "error" or finding.kind not in self._warned:
            super().finding(finding)
        self._warned.add(finding.kind)

    def summary(self, result: Result, folder: RunFolder) -> None:
        if result.status == "passed":
            for finding in result.findings:
                self.finding(finding)
        elif result.status != "interrupted":
            super().summary(result, folder)

    @contextmanager
    def progress(self, launch: Launch) -> Iterator[Callable[[], None]]:
        if self.console.is_terminal:
            with super().progress(launch) as on_tick:
                yield on_tick
        else:
            yield lambda: None
