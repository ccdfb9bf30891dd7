"""launcher=slurm: queues the job through submitit, with a task for each rank and the supervisor beside rank 0."""

import io
import os
import re
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.job import Job
from ddp_lab.launch.control import KEY_VARIABLE
from ddp_lab.launch.launchers.base import Launch, Scheduler, Ticket, boot_arguments, require_program
from ddp_lab.launch.launchers.connected import carried
from ddp_lab.launch.launchers.program import last_lines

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
_LOGGED_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}
_FORGOTTEN = "Invalid job id"
# These lead to the cluster, or are a user's settings. Inside an allocation, all others describe that.
_SETTINGS = {f"SLURM_{name}" for name in ("CONF", "CONF_SERVER", "CLUSTERS", "JWT", "SACK_SOCKET", "MPI_TYPE")}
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
            from submitit.core.utils import FailedJobError
        except ImportError:
            raise Unsupported("launcher=slurm needs submitit. Install it with `pip install submitit`.") from None
        job, logs = launch.job, launch.folder.path / "slurm"
        if re.search(r"[%\\\n]", str(logs)):
            raise InvalidInput(f"Slurm reads the % or \\ in {launch.folder.path} as a pattern. Choose another folder.")
        cores, written = job.slurm.cpus_per_task, launch.folder.read_job()["slurm"]["setup"]
        # The batch script stays in the run folder, so a line with a secret travels in a variable.
        lines = {f"DDP_LAB_SETUP_{number}": line for number, line in enumerate(job.slurm.setup)}
        private = {name: line for name, line in lines.items() if line not in written}
        variables = _for_sbatch(launch.inherited() | private | {KEY_VARIABLE: secrets.token_hex(16)})
        export = _exported(str(_options(job).get("export") or variables.get("SBATCH_EXPORT") or "ALL"), variables)
        executor = _executor(logs)
        executor.update_parameters(
            job_name=f"ddp_lab-{job.workload.name}",
            nodes=job.nodes,
            ntasks_per_node=job.world_size // job.nodes,
            cpus_per_task=cores,
            setup=[f'eval "${name}"' if name in private else line for name, line in lines.items()],
            # Some releases of srun do not take the number of cores from sbatch. All take its choice of variables.
            srun_args=["--export=ALL", *([f"--cpus-per-task={cores}"] if cores else []), *job.slurm.srun_args],
            stderr_to_stdout=True,
            wckey=None,
            # submitit's warning signal would kill the ranks, and a requeued job would write into a used folder.
            additional_parameters={"signal": "CONT@0", "no-requeue": True, **_options(job), "export": export},
        )
        command = [sys.executable, *boot_arguments("ddp_lab.cli.carried", launch.folder.path)]
        try:
            with _environment(variables), redirect_stderr(io.StringIO()):  # submitit prints the error that it raises
                return _Job(executor.submit(os.execv, sys.executable, command).job_id, executor.cluster, logs)
        except FailedJobError as error:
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


def _executor(logs: Path) -> Any:
    import submitit

    class Executor(submitit.SlurmExecutor):
        cluster: str | None = None  # where the job went, if sbatch had a choice

        def _make_submission_command(self, script: Path) -> list[str]:
            """An exported SBATCH_PARTITION or the like beats the script's options, but not the command line."""
            options = re.findall(r"^#SBATCH (.*)", script.read_text().partition("\n# setup\n")[0], re.MULTILINE)
            return ["sbatch", *shlex.split(" ".join(options)), str(script)]

        def _get_job_id_from_submission_command(self, said: Any) -> str:  # type: ignore[override]
            self.cluster = next(iter(re.findall(r"job \d+ on cluster (\S+)", said)), None)
            return super()._get_job_id_from_submission_command(said)

    return Executor(logs)


def _for_sbatch(variables: Mapping[str, str]) -> dict[str, str]:
    """Without those of an allocation around this process, which would bind the new job."""
    stale = ("SLURM_", "SRUN_") if "SLURM_JOB_ID" in variables else ()
    return {
        name: value
        for name, value in variables.items()
        if (name in _SETTINGS or not name.startswith(stale)) and name not in ("SBATCH_WAIT", "SBATCH_ARRAY_INX")
    }


def _exported(chosen: str, variables: dict[str, str]) -> str:
    """The job's key and secrets reach it even at a site that exports nothing."""
    names = [name for name in chosen.split(",") if name.upper() not in ("NONE", "NIL")]
    return chosen if "ALL" in map(str.upper, names) else ",".join([*names, *carried(variables)])


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """sbatch hands on this process's variables."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class _Job(Ticket):
    """Asks squeue, since submitit knows a job's state only where the cluster keeps accounts."""

    def __init__(self, number: str, cluster: str | None, logs: Path) -> None:
        self.name = f"Slurm job {number}" + (f" on {cluster}" if cluster else "")
        self._number, self._logs = number, logs
        self._where = [f"--clusters={cluster}"] if cluster else []  # another cluster has another job of this number
        self._state, self._remark = "PENDING", ""
        self._asked_at, self._changed_at = 0.0, time.monotonic()
        self._must_cancel = False

    def state(self, *, soon: bool = False) -> str | None:
        now = time.monotonic()
        pause_s = _LEAST_PAUSE_S if soon else min(_MOST_PAUSE_S, max(_LEAST_PAUSE_S, (now - self._changed_at) / 4))
        if self._state not in _OVER and now - self._asked_at >= pause_s:
            if self._must_cancel:
                self.cancel()
            state, self._remark = self._ask() or (self._state, "Slurm does not answer")
            self._asked_at, self._changed_at = now, self._changed_at if state == self._state else now
            self._state = state
        if self._state in _OVER:
            return None
        return self._state.lower() + (f" ({self._remark})" if self._remark else "")

    def cancel(self) -> None:
        self._must_cancel = self._run("scancel", self._number).returncode != 0

    def verdict(self) -> str | None:
        state = self._state
        if state == "UNKNOWN":  # Slurm has forgotten the job, but it told the log
            said = re.search(r"\*\*\* \w+ \S+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]*[A-Z]))?", self.error())
            state = _LOGGED_CAUSES.get(said[1], "CANCELLED") if said else state
        why = _BY_THE_SCHEDULER.get(state)
        return f"The scheduler ended {self.name}: {why} ({state})." if why else None

    def error(self) -> str:
        lines = last_lines(self._logs / f"{self._number}_0_log.out")
        nothing = [f"It wrote no log. The nodes must be able to write to {self._logs}."]
        return "\n".join([f"{self.name} ended as {self._state} and left no result.", *(lines or nothing)])

    def _ask(self) -> tuple[str, str] | None:
        """The state, and why the job waits. A job is gone only when Slurm says so, never because Slurm is silent."""
        answer = self._run("squeue", "--noheader", "--all", "--states=all", f"--jobs={self._number}", "--format=%T|%r")
        rows = re.findall(r"^([A-Z_]+)\|(.*)", answer.stdout, re.MULTILINE)
        if not rows and answer.returncode == 0:  # some sites wrap squeue in a filter or a cache
            answer = self._run("scontrol", "show", "job", self._number)
            rows = re.findall(r"^\s*JobState=(\w+) Reason=(\S+)", answer.stdout, re.MULTILINE)
        if rows:  # a federation revokes its other copies of a job once one of its clusters has started that
            state, reason = next((row for row in rows if row[0] != "REVOKED"), ("RUNNING", ""))
            return state, reason if state == "PENDING" and reason != "None" else ""
        if _FORGOTTEN not in answer.stderr:
            return None
        account = self._run("sacct", "--noheader", "--parsable2", "--allocations", "-o", "State", "-j", self._number)
        return next((word for word in account.stdout.split() if word in _OVER), "UNKNOWN"), ""

    def _run(self, program: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
        """Without the user's defaults, such as SQUEUE_PARTITION, which filter even a job that is named."""
        defaults = ("SQUEUE_", "SCANCEL_", "SACCT_", "SCONTROL_", "SLURM_CLUSTERS")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(defaults)}
        command = [program, *self._where, *arguments]
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(
                command, env=environment, capture_output=True, text=True, timeout=60, start_new_session=True
            )
        return subprocess.CompletedProcess(command, 1, "", "")
