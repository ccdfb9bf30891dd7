"""ddp-lab verify [KEY=VALUE ...] -- train.py [ARGS]: does it compute on N ranks what it computes on one?"""

import math
import os
import shlex
import signal
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.types import RunMode

from ddp_lab.analysis.verify.result import NO_VERDICT
from ddp_lab.cli.as_rank import recognise
from ddp_lab.cli.composer import Composer, parse_flags
from ddp_lab.cli.display import Display
from ddp_lab.cli.execution import claim_output, execute, exit_status
from ddp_lab.cli.overrides import literal, normalise
from ddp_lab.cli.plan import Plan, plan
from ddp_lab.cli.watch import is_typed, script_overrides
from ddp_lab.core import schema
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.phrases import counted
from ddp_lab.core.runs.claim import claim
from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.core.runs.records import Finding, Result
from ddp_lab.core.runs.sketches import REFERENCE, Replay, write_replay
from ddp_lab.core.schema import MAX_RANKS, setting
from ddp_lab.launch.launchers.base import Exporter
from ddp_lab.launch.verification import Verification

_UPDATES, _MOST_UPDATES = 5, 1000
_OWN_KEYS = ("warmup_steps", "max_restarts", "probe_buckets", "repeat", "workload.sandbox", "workload.verify_as")
_HELP = f"""\
usage: ddp-lab verify [KEY=VALUE ...] -- train.py [ARGS]

Runs the script's first updates on N ranks and on a reference, by default one
rank with the same global batch, and says where they first differ. Your
checkpoints stay as they are, and your tracker gets no run.
Exits with 0 if they agree, 1 if they differ, and 3 if that cannot be told.

The keys of `ddp-lab watch` apply, such as world_size=4 and launcher=slurm, and:

  steps
      The updates to compare, {_UPDATES} by default."""


@dataclass(frozen=True)
class Reference:
    world_size: int = setting(1, "The reference's ranks, for what does not fit on one.", at_least=1, at_most=MAX_RANKS)
    python: str | None = setting(None, "Its interpreter, to compare two environments.")
    args: str | None = setting(None, "Its arguments, in place of the job's, as '--batch-size 32' or [--batch-size,32].")

    @property
    def is_chosen(self) -> bool:
        return self.python is not None or self.args is not None


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    if {"-h", "--help"} & set(arguments[:split]):
        print(_HELP)
        for name, key in schema.keys_of(Reference).items():
            print(f"  reference.{name}", textwrap.indent(textwrap.fill(key.doc, 72), " " * 6), sep="\n")
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    plans, display = _Plans(arguments[:split], arguments[split + 1 :]), _Quiet(stderr=True)
    job = plans.of_job()
    reference = plans.of_reference(job.job)
    with plans.explaining_errors():
        folder = RunFolder(claim_output(job.config, "run", JOB_FILE).absolute())
    if os.listdir(folder.path) != [JOB_FILE]:  # the script could really write to it
        (folder.path / JOB_FILE).unlink()
        raise InvalidInput(f"hydra.run.dir={folder.path} is not empty. verify needs a folder of its own.")

    def run(name: str, replay: Replay) -> Result:
        side = RunFolder(claim(folder.path / name, JOB_FILE, key="hydra.run.dir")) if name else folder
        write_replay(side, replay)
        what = {"": "The job", REFERENCE: "The reference"}.get(name, "A control, for the rounding noise")
        size = counted((reference if name else job).job.world_size, "rank")
        display.line(f"{what}: {counted(job.job.steps, 'update')} on {size}.", "bold")
        return execute(reference if name else job, side.path, display)

    verification = Verification(folder, reference.job.world_size, plans.reference.is_chosen, run)
    result = verification.conclude(run("", Replay()))
    Display(stderr=True).summary(result, folder)
    return NO_VERDICT if result.status == "inconclusive" else exit_status([result])


class _Plans:
    def __init__(self, ours: Sequence[str], command: Sequence[str]) -> None:
        typed = [word.lstrip("+").partition("=") for word in ours if word.lstrip("+").startswith("reference.")]
        keys = {key.removeprefix("reference."): value for key, _, value in typed if value != "null"}
        self.reference: Reference = schema.build(Reference, keys, "reference.")
        others = [word for word in ours if not word.lstrip("+").startswith("reference.")]
        arguments, self._values = script_overrides("verify", others, command)
        self._flags = parse_flags(arguments)
        if self._flags.multirun:
            raise InvalidInput("verify takes one job. Remove -m, and give each key one value.")
        self._overrides = [normalise(text, False) for text in self._flags.overrides]
        if is_typed("workload.command", self._overrides):
            raise InvalidInput(
                f"verify must choose the number of ranks, so it cannot run {command[0]}. "
                "Give it the script itself: ddp-lab verify world_size=4 -- train.py [ARGS]"
            )
        if key := next((key for key in _OWN_KEYS if is_typed(key, self._overrides)), None):
            raise InvalidInput(f"verify sets {key} itself. Remove it.")
        if info := recognise(self._overrides):
            raise InvalidInput(
                f"verify starts the script several times, so it cannot run inside {info.starter}. "
                "Let the lab start the ranks: launcher=local, torchrun, accelerate, mpirun or slurm."
            )
        self.explaining_errors = Composer(self._flags.config_dir).explaining_errors

    def of_job(self) -> Plan:
        job_plan = self._plan({"workload.verify_as": "job"})
        job = job_plan.job
        if isinstance(job_plan.launcher, Exporter):
            raise InvalidInput(f"launcher={job.launcher.name} runs nothing from here. Run verify inside the cluster.")
        if job.steps > _MOST_UPDATES:
            raise InvalidInput(f"steps={job.steps} is more than verify compares. Use at most {_MOST_UPDATES}.")
        if job.world_size == self.reference.world_size and not self.reference.is_chosen:
            raise InvalidInput(
                f"world_size={job.world_size} is also the reference's, so both would be the same job. "
                "Give another world_size, or reference.args or reference.python."
            )
        return job_plan

    def of_reference(self, job: Job) -> Plan:
        """It has the job's nodes as far as it needs them."""
        size, python, words = self.reference.world_size, self.reference.python, self.reference.args
        least = math.ceil(size * job.nodes / job.world_size) if job.nodes > 1 else 1
        nodes = next(count for count in range(least, size + 1) if size % count == 0)
        values: dict[str, object] = {"workload.verify_as": "reference", "world_size": size, "nodes": nodes}
        if python is not None:
            values["python"] = literal(python)
        if words is not None:
            values["workload.args"] = [literal(word) for word in _words(words)]
        return self._plan(values)

    def _plan(self, values: dict[str, object]) -> Plan:
        fixed = {"warmup_steps": 0, "max_restarts": 0, "workload.stop_after_steps": True, "workload.sandbox": True}
        steps = {} if is_typed("steps", self._overrides) else {"steps": _UPDATES}
        composer = Composer(self._flags.config_dir, self._flags.config_name, self._values | fixed | steps | values)
        config = composer.compose(self._overrides)
        config.hydra.mode = RunMode.RUN
        job_plan = plan(composer, config)
        if job_plan.refusal is not None:
            raise job_plan.refusal
        return job_plan


def _words(text: str) -> list[str]:
    """As a shell splits them, or from a list in Hydra's brackets."""
    is_list = text.startswith("[") and text.endswith("]")
    lexer = shlex.shlex(text[1:-1] if is_list else text, posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = lexer.whitespace + "," * is_list, True, ""
    try:
        words = list(lexer)
        is_quoted_whole = len(words) == 1 and text[0] in "'\""  # as Hydra would need it
        return shlex.split(words[0]) if is_quoted_whole else words
    except ValueError as error:
        raise InvalidInput(f"reference.args={text} cannot be split into arguments: {error}.") from None


class _Quiet(Display):
    """The summary comes once, at the end."""

    def summary(self, result: Result, folder: RunFolder) -> None:
        pass

    def finding(self, finding: Finding) -> None:
        if finding.kind == "stall":  # the user may be waiting for it
            super().finding(finding)
