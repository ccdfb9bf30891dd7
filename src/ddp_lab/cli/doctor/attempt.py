"""Runs a trial as the user would, in a process of its own, and says what came of each of its jobs."""

import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ddp_lab.cli.doctor.trials import Trial
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Result

State = Literal["works", "missing", "broken", "unknown"]
_CLEAN_UP_S = 20


@dataclass(frozen=True)
class Answer:
    kind: str
    name: str
    state: State
    detail: str


def attempt(trial: Trial, command: Sequence[str], folder: Path, timeout_s: float) -> Iterator[Answer]:
    log = folder.with_suffix(".txt")
    status = _run(command, log, timeout_s * len(trial.values))
    last_words = next(reversed(log.read_text(errors="replace").strip().splitlines()), "").removeprefix("error: ")
    for number, value in enumerate(trial.values):
        run = RunFolder(folder / str(number) if len(trial.values) > 1 else folder)
        result = run.read_result()
        verdict: tuple[State, str]
        if result is not None and result.status != "interrupted":
            verdict = _judge(trial.kind, result, run)
        elif status is None:
            verdict = "unknown", "It had not ended in time, and may have waited in a queue. Raise --timeout."
        elif status == 0:
            verdict = "unknown", "It writes a valid job for a cluster, and the doctor submits none."
        else:
            verdict = "missing" if status == 2 else "broken", last_words
        yield Answer(trial.kind, trial.name_of(value), *verdict)


def _run(command: Sequence[str], log: Path, timeout_s: float) -> int | None:
    """The exit status, or None if it ran out of time."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.send_signal(signal.SIGTERM)  # the lab then stops its ranks, and cancels what it has queued
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLEAN_UP_S)
        process.kill()
        process.wait()


def _judge(kind: str, result: Result, run: RunFolder) -> tuple[State, str]:
    if result.status == "passed":
        return "works", _facts(kind, result, run)
    reasons = [finding.message for finding in result.findings if finding.severity == "error"]
    reasons += [check.detail for check in result.checks if check.passed is False]
    return "broken" if result.status == "failed" else "missing", " ".join(
        (result.error or next(iter(reasons), "A rank failed.")).split()
    )


def _facts(kind: str, result: Result, run: RunFolder) -> str:
    env = run.rank(0).read_env()
    versions = env.get("versions", {})

    def named(*names: str) -> list[str]:
        return [versions[name] if name == "mpi" else f"{name} {versions[name]}" for name in names if name in versions]

    if kind == "device":
        cores = [f"{env.get('cores')} cores"] if result.device == "cpu" else []
        return ", ".join([str(env.get("device_name")), *cores, *named("torch", "cuda", "driver")])
    facts = [f"on {result.device}"] if kind != "launcher" else []
    if kind == "backend":
        facts += [*named(result.backend), *result.notes]
        facts += [f"GPU tensors go {way}" for way in [result.info.get("mpi_gpu_tensors")] if way]
    return ", ".join(facts)
