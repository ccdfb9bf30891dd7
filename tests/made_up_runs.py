"""Run folders with chosen figures, made from a released run's files."""

import itertools
import json
from pathlib import Path

_MODEL = Path(__file__).parent / "fixtures" / "format_1" / "drill"
_JOB, _RESULT, _ENV = (json.loads((_MODEL / f"{name}.json").read_text()) for name in ("job", "result", "env_rank0"))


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


def write_repeats(sweep, step_times, *, job=None, **details):
    """Adds a run for each time to the sweep's folder."""
    free = (sweep / str(number) for number in itertools.count() if not (sweep / str(number)).exists())
    for repeat, step_time in enumerate(step_times):
        write_run(next(free), step_time, job={**(job or {}), "repeat": repeat}, **details)
    return sweep


def around(step_time, spread=0.01):
    """Five times, with a standard deviation of about 0.8 of `spread`."""
    return [step_time * (1 + spread * offset) for offset in (0, -1, 0.5, 1, -0.5)]
