"""The jobs of one tuning: the probe, and the runs that confirm its prediction."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from ddp_lab.analysis.metrics import TIME_PER_STEP
from ddp_lab.analysis.tuning.measurements import read_measurements
from ddp_lab.analysis.tuning.outcome import CONFIRM_FOLDER, PROBE_FOLDER, best_few, cap_text
from ddp_lab.analysis.tuning.prediction import Predictor
from ddp_lab.cli.as_rank import recognise, run_as_rank
from ddp_lab.cli.composer import Composer
from ddp_lab.cli.execution import claim_output, execute, exit_status, export
from ddp_lab.cli.overrides import literal, normalise, quoted
from ddp_lab.cli.plan import Plan, plan
from ddp_lab.cli.rounds import Brief, further_rounds, in_turn, plan_round
from ddp_lab.cli.watch import is_typed, script_overrides
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.job import locate
from ddp_lab.core.phrases import counted, number
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.core.runs.probes import TUNING_FILE, has_probe
from ddp_lab.core.runs.records import Result
from ddp_lab.launch.launchers.base import Exporter
from ddp_lab.training.workload import Program, TrainingWorkload

# DDP settles on its buckets in the second step, and under static_graph in the third.
_LEAST = {"warmup_steps": 3, "steps": 10}


class TuningJobs:
    def __init__(self, overrides: Sequence[str], command: Sequence[str] | None, config_dir: str | None) -> None:
        """`command` is a script and its arguments."""
        overrides, values = (overrides, {}) if command is None else script_overrides("tune", overrides, command)
        self._overrides, self._display = [normalise(text, False) for text in overrides], Brief(stderr=True)
        self._overrides = [text for text in self._overrides if text != "repeat=auto"]  # as it is anyway
        for key in ("repeat", "probe_buckets"):
            if is_typed(key, self._overrides):
                raise InvalidInput(f"tune sets {key} itself. Remove it; --repeats says how often each size runs.")
        self._rank_info = recognise(self._overrides)
        if self._rank_info:
            given = {"launcher": "external", "world_size": self._rank_info.world_size}
            self._overrides += [f"{key}={value}" for key, value in given.items() if not is_typed(key, self._overrides)]
        self._composer = Composer(config_dir, None, values)
        try:
            config = self._composer.compose(self._overrides)
        except ConfigError as error:
            raise ConfigError(str(error).replace("Add -m to sweep over them", "Give tune one")) from None
        choices = config.hydra.runtime.choices
        if config.hydra.sweeper.get("params"):
            raise ConfigError(f"experiment={choices.experiment} is a sweep, and tune takes one job. Give its keys.")
        if choices.workload == "script":
            trial = {"workload.stop_after_steps": True, "workload.sandbox": True}
            self._composer = Composer(config_dir, None, {**values, **trial})
        elif not is_typed("verify", self._overrides):
            self._overrides.append("verify=false")  # it is off the clock, and would only make every run longer
        job_plan = self._plan()
        _refuse_untunable(job_plan)
        for key, least in _LEAST.items():
            if getattr(job_plan.job, key) < least and not is_typed(key, self._overrides):
                self._overrides.append(f"{key}={least}")
        kind = "sweep" if is_typed("hydra.sweep.dir", self._overrides) else "run"
        self._is_exported = isinstance(job_plan.launcher, Exporter)
        is_other_rank = self._rank_info is not None and self._rank_info.rank > 0
        self.concludes = not (self._is_exported or is_other_rank)  # whether this process says what was found
        with self._composer.explaining_errors():
            self.path = Path() if is_other_rank else claim_output(config, kind, TUNING_FILE)
        self._probe = RunFolder(self.path / PROBE_FOLDER)

    def probe(self) -> int:
        """Returns the exit status."""
        if self._rank_info:  # the user's own launcher has started this process as a rank
            keys = {"probe_buckets": "true", "hydra.run.dir": quoted(literal(str(self._probe.path)))}
            return run_as_rank(self._rank_info, self._composer, self._with(**keys), is_sweep=False)
        job_plan = self._plan(probe_buckets="true")
        job = job_plan.job
        if self._is_exported:
            refusal = export(job_plan, claim(self._probe.path, JOB_FILE, key="hydra.run.dir"), self._display)
            if refusal is None:
                self._display.line("That job is the probe. Once it has run, give its results to `ddp-lab tune DIR`.")
            return exit_status([refusal] if refusal else [])
        self._display.line(f"Probe: {counted(job.total_steps, 'step')} with one bucket, then the group's all-reduce.")
        result = self._run(job_plan, self._probe.path)
        if result.status != "passed" or has_probe(self._probe.rank(0)) or job_plan.program is None:
            return exit_status([result])
        updates = int(result.metrics.get("total_steps", 0))
        if updates >= job.total_steps:
            return 0  # it has no DDP wrapper, as reading the folder will say
        if updates < 3:
            raise InvalidInput(
                f"The script ended after {counted(updates, 'optimizer update')}, and tune needs at least 3. "
                "Let it train for longer."
            )
        # A script is measured where it is stopped, and this one ended before that.
        warmup_steps = min(job.warmup_steps, updates - 1)
        self._display.line(f"The script has only {updates} updates, so it runs again with those.")
        self._overrides = self._with(warmup_steps=warmup_steps, steps=updates - warmup_steps)
        self._probe.path.rename(self.path / f"{PROBE_FOLDER}-unfinished")
        return exit_status([self._run(self._plan(probe_buckets="true"), self._probe.path)])

    def confirm(self, best: int, repeats: int | None) -> int:
        """Run the default and the `best` other sizes `repeats` times, or until a verdict. Returns the exit status."""
        if self._rank_info:
            self._display.line(
                f"These ranks were started once, by {self._rank_info.starter}, so no size can be run to confirm. "
                "For that, let the lab start them: launcher=slurm, mpirun or torchrun."
            )
            return 0
        sizes = [prediction.bucket_cap_mb for prediction in best_few(Predictor(read_measurements(self._probe)), best)]
        configs = [self._compose(bucket_cap_mb=cap_text(size)) for size in sizes]
        path, settings = self.path / CONFIRM_FOLDER, range(len(sizes))
        rounds: Iterable[tuple[int, Sequence[int]]]
        if repeats is None:
            folders, budget = [path / str(index) for index in settings], self._plan().job
            rounds = chain([(0, settings)], further_rounds(path, folders, budget, time.monotonic(), self._display))
        else:  # a single size has nothing to be compared with
            rounds = ((turn, in_turn(settings, turn)) for turn in range(repeats if sizes[1:] else min(repeats, 1)))
        results: list[Result] = []
        failed: set[int] = set()
        try:
            for turn, index in ((turn, index) for turn, own in rounds for index in own if index not in failed):
                job_plan = plan_round(self._composer, configs[index], turn, is_paired=repeats is None)
                results.append(result := self._run(job_plan, path / str(len(results))))
                if result.status != "passed" or TIME_PER_STEP not in result.metrics:
                    if result.status == "interrupted" or index == 0:
                        break
                    failed.add(index)
                elif repeats or not turn:
                    took = number(result.metrics[TIME_PER_STEP])
                    self._display.line(f"[{len(results)}] bucket_cap_mb={cap_text(sizes[index])}  {took} ms")
        except KeyboardInterrupt:  # between two jobs; what has run is still worth showing
            return 130
        return exit_status(results)

    def _with(self, **keys: object) -> list[str]:
        kept = [text for text in self._overrides if not any(is_typed(key, [text]) for key in keys)]
        return [*kept, *(f"{key}={value}" for key, value in keys.items())]

    def _compose(self, **keys: object) -> DictConfig:
        config = self._composer.compose(self._with(**keys))
        config.hydra.mode = RunMode.RUN
        return config

    def _plan(self, **keys: object) -> Plan:
        job_plan = plan(self._composer, self._compose(**keys))
        if job_plan.refusal is not None:
            raise job_plan.refusal
        return job_plan

    def _run(self, job_plan: Plan, path: Path) -> Result:
        return execute(job_plan, claim(path, JOB_FILE, key="hydra.run.dir"), self._display)


def _refuse_untunable(job_plan: Plan) -> None:
    job, is_script = job_plan.job, job_plan.program is not None
    with suppress(ConfigError):  # a class that only the ranks' interpreter can load
        if not issubclass(locate(job.workload.target, "workload"), TrainingWorkload | Program):
            raise InvalidInput(
                f"workload={job.workload.name} does not use the lab's training loop, so tune cannot probe it. "
                "Choose a training workload, or give a script after --."
            )
    if job.world_size == 1 and not is_script:  # a script may start ranks of its own
        raise InvalidInput("world_size=1 reduces nothing, so its bucket size does not matter. Use 2 or more.")
    if job.fault.name != "none":
        raise InvalidInput(f"fault={job.fault.name} would spoil the times that tune compares. Remove it.")
