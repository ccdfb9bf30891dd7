"""workload=script: a user's unmodified script or command. `ddp-lab watch` is its short form."""

import os
import shutil
from dataclasses import dataclass
from typing import Literal

from ddp_lab.core.errors import InvalidInput, NotFound
from ddp_lab.core.job import Job
from ddp_lab.core.placeholders import fill
from ddp_lab.core.schema import setting
from ddp_lab.training.workload import Program

LOOP_KEYS = ("grad_accum", "no_sync", "max_grad_norm", "seed", "compile", "verify", "log_buckets", "eval_every")


@dataclass(frozen=True)
class Script(Program):
    script: str | None = setting(None, "The file to run.")
    module: str | None = setting(None, "Or the module to run, as with python -m.")
    command: str | None = setting(None, "Or the program that starts the ranks, with launcher=command.")
    args: list[str] = setting([], "Its arguments.")
    stop_after_steps: bool = setting(
        False, "End it after warmup_steps + steps updates. watch sets this if given steps."
    )
    sandbox: bool = setting(False, "Keep it from changing your files and your tracker. verify and tune set this.")
    verify_as: Literal["job", "reference"] | None = setting(None, "Sketch its updates. verify sets this.")

    def check(self, job: Job) -> None:
        if [self.script, self.module, self.command].count(None) != 2:
            raise InvalidInput(
                "workload=script needs one script, module or command. Use: ddp-lab watch -- train.py [ARGS]"
            )
        if self.command is not None:
            _check_command(self.command, job)
        if self.script is not None and not os.path.exists(self.script):
            raise NotFound(f"workload.script={self.script} does not exist (looked for {os.path.abspath(self.script)}).")
        # A cluster's overlay may set these for other workloads, so only typing one is a mistake.
        for override in job.origin.overrides:
            key = override.lstrip("+").partition("=")[0]
            if key in (*LOOP_KEYS, "precision", "backend"):
                raise InvalidInput(f"{override} has no effect on a script, which decides that itself. Remove it.")
            if key == "steps" and not self.stop_after_steps:
                raise InvalidInput(f"{override} has no effect on a script without workload.stop_after_steps=true.")
        if job.profile == "nsys":
            raise InvalidInput("profile=nsys has no effect on a script. Use profile=torch, or start it under nsys.")
        if job.probe_buckets and not self.stop_after_steps:
            raise InvalidInput("probe_buckets=true measures a script where it is stopped. Add steps=N.")

    def arguments(self, job: Job) -> list[str]:
        args = fill(self.args, job.args)
        if self.command is not None:
            return [self.command, *args]
        return [self.script, *args] if self.script is not None else ["-m", str(self.module), *args]


def _check_command(command: str, job: Job) -> None:
    if job.launcher.name != "command":
        raise InvalidInput(f"workload.command={command} starts the ranks itself. Add launcher=command.")
    if job.max_restarts:
        raise InvalidInput(f"max_restarts={job.max_restarts} has no effect on {command}. Leave restarts to that.")
    if shutil.which(command, path=job.env.get("PATH")):
        return
    if not os.path.isfile(command):
        raise NotFound(f"{command} does not exist, as a file or on the PATH.")
    if os.access(command, os.X_OK):
        raise InvalidInput(f"{command} is not on the PATH. Write ./{command}.")
    raise InvalidInput(f"{command} is not executable. Use `chmod +x {command}`, or put its shell in front of it.")
