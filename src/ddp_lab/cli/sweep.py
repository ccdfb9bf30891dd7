"""Runs a sweep: any Hydra sweeper chooses the jobs, and hands them in batches to the lab."""

import math
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from ddp_lab.analysis.compare.race import MOST_SETTINGS
from ddp_lab.analysis.metrics import cost
from ddp_lab.analysis.runs import Run
from ddp_lab.cli.composer import Composer, expose, task_overrides
from ddp_lab.cli.continuation import EarlierJobs, sole_use
from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import Prepared, claim_output, execute, export, finish, prepare
from ddp_lab.cli.plan import Plan, plan
from ddp_lab.cli.rounds import Brief, further_rounds, plan_round
from ddp_lab.cli.terminal import short_path
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import JOB_FILE, SWEEP_FILE
from ddp_lab.core.runs.records import Result
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.follower import abandon
from ddp_lab.launch.launchers.base import Exporter, Scheduler
from ddp_lab.launch.signals import noting_signals


class Sweep:
    def __init__(self, composer: Composer, master: DictConfig, display: Display) -> None:
        self._composer, self._master, self._display = composer, master, display
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._count = 0  # of the jobs that the sweeper has asked for
        self._earlier = EarlierJobs(composer)
        self._first_round: list[tuple[Plan, Path]] = []  # under repeat=auto, each setting and its run
        self._started = time.time()
        self.results: list[Result] = []
        self.path = Path()

    def run(self) -> None:
        master = self._master
        if master.hydra.runtime.choices["hydra/launcher"] != "basic":
            raise ConfigError("hydra/launcher cannot be changed. Choose how ranks start with launcher=NAME.")
        with self._composer.explaining_errors():
            begun = self._begun_folder()
            self.path = begun or claim_output(master, "sweep", SWEEP_FILE)
        record = self.path / SWEEP_FILE
        with sole_use(self.path):
            self._earlier, as_it_was = EarlierJobs(self._composer, begun), record.read_bytes()
            try:
                started = time.monotonic()
                self._hand_to_sweeper()
                self._repeat_until_decided(started)
            except KeyboardInterrupt:
                if self._count:
                    folder = Secrets(os.environ).scrub(shlex.quote(short_path(self.path)))
                    self._display.line(f"To continue, add: skip_finished=true hydra.sweep.dir={folder}", "bold")
                raise
            finally:
                if begun and not self._count:  # refused whole: change nothing
                    record.write_bytes(as_it_was)
                elif not any(path.is_dir() for path in self.path.iterdir()):  # and of a new one, leave nothing
                    record.unlink()
                    with suppress(OSError):
                        self.path.rmdir()

    def _begun_folder(self) -> Path | None:
        """The folder of the sweep that this one continues."""
        master = self._master
        expose(master)
        unresolved: Any = OmegaConf.to_container(master.hydra.sweep)
        wants_to = master.get("skip_finished") is True
        if "${now:" in str(unresolved["dir"]):
            if wants_to and any(text.startswith("skip_finished=") for text in task_overrides(master)):
                raise ConfigError("skip_finished=true continues a sweep in its folder. Add hydra.sweep.dir=FOLDER.")
            return None
        path = Path(str(master.hydra.sweep.dir)).expanduser()
        if not os.path.isfile(path / SWEEP_FILE):
            return None
        if not wants_to:
            raise InvalidInput(
                f"hydra.sweep.dir={path} already holds results. "
                "Choose another folder, or continue that sweep with skip_finished=true."
            )
        return path

    def _hand_to_sweeper(self) -> None:
        # The sweeper saves the config that it is given, so that one has its secrets hidden.
        public = self._master.copy()
        plain: Any = OmegaConf.to_container(public, enum_to_str=True)
        with open_dict(public):
            public.merge_with(Secrets(os.environ).hide(plain))
            public.hydra.mode = RunMode.MULTIRUN
            public.hydra.sweep.dir = str(self.path)
            public.hydra.launcher._target_ = "hydra_plugins.ddp_lab_launcher.BatchLauncher"
        context = HydraContext(self, Callbacks())  # type: ignore[arg-type]
        with self._composer.explaining_errors():
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=self._launch, config=public
            )
            sweeper.sweep(task_overrides(self._master))

    def _repeat_until_decided(self, started: float) -> None:
        if not self._first_round:
            return
        plans, folders = zip(*self._first_round, strict=True)
        for number, settings in further_rounds(self.path, folders, plans[0].job, started, self._display):
            self._run([self._plan_round(plans[index].config, number) for index in settings])

    def _plan_round(self, config: DictConfig, number: int) -> Plan:
        return plan_round(self._composer, config, number, sweep_started=self._started)

    # A sweeper takes this object for Hydra's config loader, and composes a whole batch through it
    # before it launches any of it. So a typo refuses the sweep, and no job is composed twice.
    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        return self._plan(sweep_overrides).config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._composer.loader, name)

    def _plan(self, overrides: Sequence[str]) -> Plan:
        key = tuple(overrides)
        if key not in self._plans:
            config = self._composer.compose_job(self._master, overrides)
            config.hydra.mode = RunMode.MULTIRUN
            config.hydra.job.num, config.hydra.job.id = len(self._plans), str(len(self._plans))
            is_auto = config.get("repeat") == "auto"
            self._plans[key] = self._plan_round(config, 0) if is_auto else plan(self._composer, config)
            if len(self._plans) == 1:
                self._plans[key].warm_up()
        return self._plans[key]

    def _launch(self, batch: Sequence[Sequence[str]]) -> list[JobReturn]:
        plans = [self._plan(overrides) for overrides in batch]
        if not self._count and any(job_plan.job.origin.paired for job_plan in plans):
            self._check_rounds(plans)
            self._display = Brief(self._display.console.stderr)
        # With repeats outermost, a drift of the machine's speed falls on every config alike.
        order = sorted(range(len(plans)), key=lambda index: int(plans[index].job.repeat))
        results = self._run([plans[index] for index in order])
        returns = {index: _job_return(batch[index], result) for index, result in zip(order, results, strict=True)}
        return [returns[index] for index in range(len(plans))]

    def _check_rounds(self, plans: Sequence[Plan]) -> None:
        if any(isinstance(job_plan.launcher, Exporter) for job_plan in plans):
            raise InvalidInput(
                "repeat=auto needs each round's results, but this launcher only writes the jobs. Use repeat=0,1,2,3,4."
            )
        sweeper = self._master.hydra.sweeper
        is_whole = sweeper._target_.endswith(".BasicSweeper") and not sweeper.max_batch_size
        if is_whole and not 2 <= len(plans) <= MOST_SETTINGS:
            raise InvalidInput(
                f"repeat=auto compares 2 to {MOST_SETTINGS} settings, and this sweep has {len(plans)}. "
                "Sweep a key, as in bucket_cap_mb=25,100, or use a fixed number of repeats: repeat=0,1,2,3,4."
            )

    def _run(self, batch: Sequence[Plan]) -> list[Result | None]:
        """A scheduler gets all of its jobs at once. The results are then taken in order."""
        plans = dict(enumerate(batch, start=self._count))
        self._count += len(plans)
        queued: dict[int, Prepared] = {}
        done = {number: run for number, job_plan in plans.items() if (run := self._earlier.take_finished(job_plan.job))}
        try:
            for number, job_plan in plans.items():
                if number not in done and isinstance(job_plan.launcher, Scheduler):
                    with noting_signals() as signals:  # else a job could be queued and its number lost
                        queued[number] = prepare(job_plan, self._claim_job_folder(job_plan, number))
                    if signals:
                        raise KeyboardInterrupt
            return [self._take(number, job_plan, queued, done.get(number)) for number, job_plan in plans.items()]
        finally:
            left = [(job.launch, job.ticket) for job in reversed(queued.values()) if job.ticket]
            with noting_signals():
                for _, ticket in left:
                    ticket.cancel()
                for launch, ticket in left:
                    abandon(launch, ticket)

    def _take(self, number: int, job_plan: Plan, queued: dict[int, Prepared], done: Run | None) -> Result | None:
        job = job_plan.job
        if not job.origin.paired or job.repeat == 0:
            self._display.announce(number, self._count, job.name)
        result: Result | None
        if done:
            result, path = done.result, done.folder.path
            self._display.line(f"Skipped: it is finished ({done.status}) in {short_path(path)}\n", "dim")
        elif number in queued:
            behind = [other.ticket for key, other in queued.items() if other.ticket and key != number]
            result, path = finish(queued[number], self._display, behind), queued[number].launch.folder.path
            del queued[number]
        else:
            run = export if isinstance(job_plan.launcher, Exporter) else execute
            result = run(job_plan, path := self._claim_job_folder(job_plan, number), self._display)
        if job.origin.paired and job.repeat == 0:
            self._first_round.append((job_plan, path))
        self.results += [result] if result else []
        if result and result.status == "interrupted":
            raise KeyboardInterrupt
        return result

    def _claim_job_folder(self, job_plan: Plan, number: int) -> Path:
        config, secrets = job_plan.config, Secrets(os.environ)
        secrets.hide(job_plan.job.to_dict())  # the folder may be named after the overrides
        self._earlier.make_room(job_plan.job, outlives_the_sweep=isinstance(job_plan.launcher, Scheduler | Exporter))
        config.hydra.job.num, config.hydra.job.id = number, str(number)
        expose(config)
        subfolder = secrets.scrub(str(config.hydra.sweep.subdir))
        return claim(self.path / subfolder, JOB_FILE, key="hydra.sweep.subdir", may_rename=True)


def _job_return(overrides: Sequence[str], result: Result | None) -> JobReturn:
    job_return = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
    metrics = result.metrics if result and result.status == "passed" else {}
    job_return.return_value = cost(metrics) or math.inf  # what a sweeper that optimises makes small
    return job_return
