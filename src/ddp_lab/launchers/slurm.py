"""launcher=slurm: queues the job through submitit, with a task for each rank and the supervisor beside rank 0."""

import io
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from ddp_lab.errors import InvalidInput, Unsupported
from ddp_lab.job import Job
from ddp_lab.launchers.base import Launch, Scheduler, Ticket, boot_arguments, require_program
from ddp_lab.launchers.program import last_lines
from ddp_lab.link import KEY_VARIABLE

INSTALL = "Run this on a login node of a Slurm cluster (`apt install slurm-client`), or use launcher=local."
_NAMED = ("partition", "account", "qos", "time", "gpus_per_node", "mem")  # keys that are options of sbatch
_NO_CLUSTER = re.compile("Could not establish a configuration source|Unable to contact slurm controller")
_OURS = {"nodes": "nodes", "ntasks": "world_size", "ntasks-per-node": "world_size", "array": "-m"}
_BY_THE_SCHEDULER = {
    "TIMEOUT": "it reached its time limit",
    "CANCELLED": "it was cancelled",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "one of its nodes failed",
    "BOOT_FAIL": "one of its nodes did not boot",
    "DEADLINE": "it passed its deadline",
    "OUT_OF_MEMORY": "it ran out of memory",
}
_OVER = {"COMPLETED", "FAILED", "UNKNOWN", *_BY_THE_SCHEDULER}
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.5, 15.0  # between questions to the controller, which the whole cluster shares


class Slurm(Scheduler):
    def check(self, job: Job) -> None:
        if not re.fullmatch(r"(\d+-)?\d+(:\d\d?){0,2}|UNLIMITED|INFINITE", str(job.slurm.time)):
            raise InvalidInput(f"slurm.time={job.slurm.time} is no time limit. Use minutes, or [DAYS-]HH:MM:SS.")
        for name, value in _options(job).items():
            if name in _OURS:
                raise InvalidInput(f"slurm.options.{name} follows from {_OURS[name]}. Use that instead.")
            if not re.fullmatch(r"[a-z][a-z-]*", name) or isinstance(value, dict | list) or "\n" in str(value):
                raise InvalidInput(f"slurm.options.{name}={value!r} is no option of sbatch. Give one line of text.")

    def submit(self, launch: Launch) -> Ticket:
        for program in ("sbatch", "srun"):
            require_program(program, INSTALL)
        try:
            import submitit
        except ImportError:
            raise Unsupported("launcher=slurm needs submitit. Install it with `pip install submitit`.") from None
        job, logs = launch.job, launch.folder.path / "slurm"
        if re.search(r"[%\\\n]", str(logs)):
            raise InvalidInput(f"Slurm reads the % or \\ in {launch.folder.path} as a pattern. Choose another folder.")
        cores, written = job.slurm.cpus_per_task, launch.folder.read_job()["slurm"]["setup"]
        # The batch script stays in the run folder, so a line with a secret travels in a variable.
        lines = {f"DDP_LAB_SETUP_{number}": line for number, line in enumerate(job.slurm.setup)}
        private = {name: line for name, line in lines.items() if line not in written}
        executor = submitit.SlurmExecutor(logs)
        executor.update_parameters(
            job_name=f"ddp_lab-{job.workload.name}",
            nodes=job.nodes,
            ntasks_per_node=job.world_size // job.nodes,
            cpus_per_task=cores,
            setup=[f'eval "${name}"' if name in private else line for name, line in lines.items()],
            # Some releases of srun do not take the number of cores from sbatch.
            srun_args=[*([f"--cpus-per-task={cores}"] if cores else []), *job.slurm.srun_args],
            stderr_to_stdout=True,
            wckey=None,
            # submitit's warning signal would kill the ranks, and a requeued job would write into a used folder.
            additional_parameters={"signal": "CONT@0", "no-requeue": True, **_options(job)},
        )
        command = [sys.executable, *boot_arguments("ddp_lab.cli.carried", launch.folder.path)]
        try:
            with (
                _environment(launch.inherited() | private | {KEY_VARIABLE: secrets.token_hex(16)}),
                redirect_stderr(io.StringIO()),  # submitit prints the error that it then raises
            ):
                return _Job(executor.submit(os.execv, sys.executable, command).job_id, logs)
        except submitit.core.utils.FailedJobError as error:
            if silence := _NO_CLUSTER.search(str(error)):
                raise Unsupported(
                    f"Slurm is installed, but no cluster answers here (sbatch: {silence[0]}). "
                    "Run this on a login node, or use launcher=local."
                ) from None
            raise InvalidInput(
                f"Slurm refused the job: {' '.join(str(error).split()).rstrip('.')}. "
                f"Check {_request(job)} against what `sinfo` shows."
            ) from None


def _request(job: Job) -> str:
    """Slurm's errors are in its own terms, such as gres, so this names the keys behind them."""
    values = {name: getattr(job.slurm, name) for name in (*_NAMED, "cpus_per_task")}
    keys = [f"slurm.{name}={value}" for name, value in values.items() if value is not None]
    keys += [f"slurm.options.{name}" for name in job.slurm.options]
    return ", ".join([f"nodes={job.nodes}", f"world_size={job.world_size}", *keys])


def _options(job: Job) -> dict[str, Any]:
    options = {name: getattr(job.slurm, name) for name in _NAMED} | job.slurm.options
    return {
        name.lstrip("-").replace("_", "-"): value
        for name, value in options.items()
        if value is not None and value is not False
    }


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """sbatch hands on this process's variables. Those of an allocation around it would bind the new job."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update({k: v for k, v in variables.items() if not k.startswith("SLURM_") or k == "SLURM_CONF"})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class _Job(Ticket):
    """Asks squeue, since submitit knows a job's state only where the cluster keeps accounts."""

    def __init__(self, number: str, logs: Path) -> None:
        self.name, self._number, self._logs = f"Slurm job {number}", number, logs
        self._state, self._reason = "PENDING", "None"
        self._asked_at, self._changed_at = 0.0, time.monotonic()

    def state(self, *, soon: bool = False) -> str | None:
        now = time.monotonic()
        pause_s = _LEAST_PAUSE_S if soon else min(_MOST_PAUSE_S, max(_LEAST_PAUSE_S, (now - self._changed_at) / 4))
        if self._state not in _OVER and now - self._asked_at >= pause_s:
            state, self._reason = self._ask()
            self._asked_at, self._changed_at = now, self._changed_at if state == self._state else now
            self._state = state
        if self._state in _OVER:
            return None
        has_reason = self._state == "PENDING" and self._reason != "None"
        return self._state.lower() + (f" ({self._reason})" if has_reason else "")

    def cancel(self) -> None:
        _run("scancel", self._number)

    def verdict(self) -> str | None:
        state = self._state
        if state == "UNKNOWN":  # Slurm has forgotten the job, but it told the log
            said = re.search(r"\*\*\* \w+ \S+ ON \S+ CANCELLED AT \S+ (DUE TO TIME LIMIT)?", self.error())
            state = state if said is None else "TIMEOUT" if said[1] else "CANCELLED"
        why = _BY_THE_SCHEDULER.get(state)
        return f"The scheduler ended {self.name}: {why} ({state})." if why else None

    def error(self) -> str:
        lines = last_lines(self._logs / f"{self._number}_0_log.out")
        nothing = [f"It wrote no log. The nodes must be able to write to {self._logs}."]
        return "\n".join([f"{self.name} ended as {self._state} and left no result.", *(lines or nothing)])

    def _ask(self) -> tuple[str, str]:
        queue = _run("squeue", "--noheader", "--states=all", f"--jobs={self._number}", "--format=%T|%r")
        if queue.returncode and "Invalid job id" not in queue.stderr:
            return self._state, self._reason  # the controller is busy or restarting
        state, _, reason = queue.stdout.strip().partition("|")
        if not state:
            account = _run("sacct", "--noheader", "--parsable2", "--allocations", "-o", "State", "-j", self._number)
            state = next((word for word in account.stdout.split()[:1] if word in _OVER), "UNKNOWN")
        return state, reason


def _run(*command: str) -> "subprocess.CompletedProcess[str]":
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=60, start_new_session=True)
    return subprocess.CompletedProcess(command, 1, "", "")
