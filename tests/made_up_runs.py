"""Run folders with chosen figures, made from a released run's files."""

import itertools
import json
import random
from pathlib import Path

from ddp_lab.core.runs import events
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.journal import JournalFiles, JournalWriter, form_of

_MODEL = Path(__file__).parent / "fixtures" / "format_1" / "drill"
_JOB, _RESULT, _ENV = (json.loads((_MODEL / f"{name}.json").read_text()) for name in ("job", "result", "env_rank0"))


NO_STEPS = dict.fromkeys(("step_time_ms_median", "step_time_ms_mean", "samples_per_s"))


def write_run(path, step_time=100.0, *, job=None, result=None, metrics=None, env=None, losses=None):
    path.mkdir(parents=True)
    job = {
        **_JOB,
        "fault": {"_name_": "none"},
        "origin": {"overrides": [f"{key}=" for key in job or ()]},
        **(job or {}),
    }
    metrics = {
        "step_time_ms_median": step_time,
        "step_time_ms_mean": step_time,
        "samples_per_s": 1e3 * job["world_size"] / step_time,
        **(metrics or {}),
    }
    result = {**_RESULT, "label": "made up", "checks": [], "findings": [], "drill": None, **(result or {})}
    (path / "job.json").write_text(json.dumps(job))
    (path / "result.json").write_text(json.dumps({**result, "metrics": metrics}))
    (path / "env_rank0.json").write_text(json.dumps({**_ENV, **(env or {})}))
    if losses is not None:
        lines = ({"step": i, "warmup": False, "step_time_ms": step_time, "loss": x} for i, x in enumerate(losses))
        (path / "metrics_rank0.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_steps(path, ranks):
    """`ranks` has the lines of each. Returns their files."""
    files = [RankFiles(path, rank) for rank in range(len(ranks))]
    for own, lines in zip(files, ranks, strict=True):
        own.steps.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return files


def write_repeats(sweep, step_times, *, job=None, **details):
    """Adds a run for each time to the sweep's folder."""
    free = (sweep / str(number) for number in itertools.count() if not (sweep / str(number)).exists())
    for repeat, step_time in enumerate(step_times):
        write_run(next(free), step_time, job={**(job or {}), "repeat": repeat}, **details)
    return sweep


def around(step_time, spread=0.01):
    """Five times, with a standard deviation of about 0.8 of `spread`."""
    return [step_time * (1 + spread * offset) for offset in (0, -1, 0.5, 1, -0.5)]


def write_ranks(path, ranks, steps, late_rank, *, passes=1, own_loop=True, split=None):
    """A step has 2 ms of input, about 50 of compute and 10 of all-reduce. `late_rank` computes for 40 more.

    Where the model is `split`, into "shards" or "stages", the journals also say how long each rank was held up.
    """
    write_run(path, 104.0, job={"world_size": ranks, "warmup_steps": 1}, result={"world_size": ranks})
    op = "reduce_scatter_tensor" if split else "all_reduce"
    form, dice = form_of("0", op, "8", "float32", "sum", "gradient", None, None), random.Random(0)
    for rank in range(ranks):
        journal, lines = JournalWriter(JournalFiles(path, rank, 1)), []
        for step in range(steps):
            for number in range(passes):
                ready_ms = (50 + 40 * (rank == late_rank) + dice.random()) / passes + 2 * (number == 0)
                for arrival_ms in (ready_ms,) if split else (ready_ms / 2, ready_ms):
                    journal.done(form, journal.issue(form, step), arrival_ms)
            total = 104.0 if own_loop else 102.5
            held = (10 + 40 * (rank != late_rank), rank if split == "stages" else None) if split else ()
            journal.step(events.StepEnd(0, step, total, 2, 20, 80.5, 0, 0, 0, 900, passes, "0", 8, None, None, *held))
            line = {"step": step, "warmup": step == 0, "step_time_ms": total, "input_ms": 2.0}
            line |= {"memory_resident_mib": 900 + dice.random() * 20 + 9 * step * (rank == late_rank)}
            lines.append(line | ({"forward_ms": 20.0, "backward_ms": 80.5} if own_loop else {}))
        journal.close()
        (path / f"metrics_rank{rank}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
