"""workload=script: a user's unmodified script. `ddp-lab watch` is its short form."""

import os
from dataclasses import dataclass

from ddp_lab.errors import InvalidInput, NotFound
from ddp_lab.job import Job
from ddp_lab.schema import setting
from ddp_lab.workload import Program

_LOOP_KEYS = ("grad_accum", "no_sync", "max_grad_norm", "seed", "compile", "verify", "profile", "log_buckets")


@dataclass(frozen=True)
class Script(Program):
    script: str | None = setting(None, "The file to run.")
    module: str | None = setting(None, "Or the module to run, as with python -m.")
    args: list[str] = setting([], "Its arguments.")
    stop_after_steps: bool = setting(
        False, "End it after warmup_steps + steps updates. watch sets this if given steps."
    )

    def check(self, job: Job) -> None:
        if (self.script is None) == (self.module is None):
            raise InvalidInput("workload=script needs one script or module. Use: ddp-lab watch -- train.py [ARGS]")
        if self.script is not None and not os.path.exists(self.script):
            raise NotFound(f"workload.script={self.script} does not exist (looked for {os.path.abspath(self.script)}).")
        # A cluster's overlay may set these for other workloads, so only typing one is a mistake.
        for override in job.origin.overrides:
            key = override.lstrip("+").partition("=")[0]
            if key in (*_LOOP_KEYS, "precision", "backend"):
                raise InvalidInput(f"{override} has no effect on a script, which decides that itself. Remove it.")
            if key == "steps" and not self.stop_after_steps:
                raise InvalidInput(f"{override} has no effect on a script without workload.stop_after_steps=true.")
        if job.probe_buckets and not self.stop_after_steps:
            raise InvalidInput("probe_buckets=true measures a script where it is stopped. Add steps=N.")

    def arguments(self) -> list[str]:
        return [self.script, *self.args] if self.script is not None else ["-m", str(self.module), *self.args]
