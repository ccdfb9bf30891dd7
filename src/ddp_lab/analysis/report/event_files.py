"""Runs as TensorBoard event files: their metrics as scalars, and the keys that were swept as hyperparameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ddp_lab.analysis.compare.groups import Group, differing_config, differing_environment, naming_keys
from ddp_lab.analysis.curves import step_curves
from ddp_lab.analysis.plain_text import printable
from ddp_lab.analysis.runs import Run, as_numbers
from ddp_lab.core.runs.folder import JOB_FILE
from ddp_lab.core.runs.logged import Curve, mean_logged

FILE_NAME = "events.out.tfevents.ddp_lab"  # always the same, so that writing again replaces it


def write_event_files(groups: Sequence[Group], folder: Path) -> None:
    """One folder for each run. TensorBoard takes runs with the same hyperparameters for repeats."""
    for group, hyperparameters in zip(groups, _hyperparameters(groups), strict=True):
        for run in group.runs:
            (folder / run.name).mkdir(parents=True, exist_ok=True)
            with closing(RecordWriter((folder / run.name / FILE_NAME).open("wb"))) as writer:
                for event in _events(run, group.label, hyperparameters):
                    writer.write(event.SerializeToString())


def _hyperparameters(groups: Sequence[Group]) -> list[dict[str, str | float]]:
    """What tells the groups apart, or for a single group what was typed."""
    keys = naming_keys(groups, differing_config(groups))
    keys += [name for name in differing_environment(groups, keys) if any(name in group.software for group in groups)]
    keys = keys or [key for key in groups[0].config if key in groups[0].runs[0].typed_keys or key == "workload"]
    columns = {}
    for key in keys:
        texts = [printable(group.facts.get(key, "unset")) for group in groups]
        columns[printable(key)] = as_numbers(texts) or texts
    return [{key: values[index] for key, values in columns.items()} for index in range(len(groups))]


def _events(run: Run, label: str, hyperparameters: Mapping[str, str | float]) -> Iterator[Event]:
    curves = step_curves(run)
    logged = mean_logged(run.ranks)
    curves |= {f"logged/{name}" if name in curves else name: curve for name, curve in logged.items()}
    began = (run.folder.path / JOB_FILE).stat().st_mtime
    moments = _moments(began, curves.get("step_time_ms", {}))
    last_step = max(moments, default=0)
    curves |= {
        f"result/{name}": {last_step: value} for name, value in (run.result.metrics if run.result else {}).items()
    }

    def event(summary: Summary, step: int) -> Event:
        return Event(wall_time=moments.get(step, began), step=step, summary=summary)

    yield Event(wall_time=began, file_version="brain.Event:2")
    yield event(hparams_pb(hyperparameters, trial_id=printable(label), start_time_secs=began), 0)
    for name, curve in curves.items():
        for step in sorted(curve):
            yield event(scalar_pb(printable(name), curve[step]), step)


def _moments(began: float, times_ms: Curve) -> Curve:
    """When each step ended, had nothing come between the steps."""
    steps = sorted(times_ms)
    elapsed_ms = itertools.accumulate(times_ms[step] if times_ms[step] >= 0 else 0.0 for step in steps)
    return {step: began + ms / 1e3 for step, ms in zip(steps, elapsed_ms, strict=True)}
