"""The files of `verify`: what each rank saw at each optimizer step, and what a reference is told to repeat.

The run folder holds the job on N ranks. The reference and its controls are run folders inside it.
"""

import base64
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ddp_lab.core.runs.files import append_line, parse_lines, read_blocks, read_json, to_json, write_atomically
from ddp_lab.core.runs.folder import RankFiles, RunFolder

PROJECTIONS = 64  # numbers in a sketch
REFERENCE, CONTROLS = "reference", ("control", "control2")
_REPLAY_FILE = "replay.json"


@dataclass
class Shard:
    """What one rank holds of one parameter.

    A sketch is a pair: which part of the tensor it covers, and its encoded projections. Different parts add up to
    the whole, and equal parts are replicas.
    """

    name: str
    shape: list[int]  # of the whole parameter
    eps: float  # of the dtype that it is kept in
    before: tuple[str, str]
    gradient: tuple[str, str] | None = None  # None: it is not trained in this step
    after: tuple[str, str] | None = None
    rate: float | None = None  # the learning rate that the script chose


@dataclass
class Pass:
    """One iteration over a DataLoader."""

    dataset: str  # its class and length
    line: str
    number: int  # among those of this dataset and line
    length: int = 0  # in batches
    batches: list[list[int]] | None = field(default_factory=list)  # None: the loader draws no lists of indices
    has_ended: bool = False

    @property
    def key(self) -> str:
        return f"{self.dataset} {self.line} {self.number}"


@dataclass
class OptimizerStep:
    """A line of sketches_rank{r}.jsonl. Most fields tell what has happened since the line before."""

    update: int = 0  # the steps of several optimizers after one backward pass are one update
    shards: list[Shard] = field(default_factory=list)
    where: str | None = None
    eps: float = 0.0  # of the coarsest arithmetic that was seen
    seed: int = 0  # torch's
    drew_shards: bool = False  # a DTensor was filled with random numbers
    base_rate: float | None = None  # of the optimizer's first group, before any schedule
    scheduler_steps: int = 0  # so far, of this optimizer's scheduler
    turns: list[int] | None = None  # the scheduler's coming steps at which the rate's trend changes, if looked for
    overflows: int = 0  # so far: updates that loss scaling skipped
    backwards: int = 0
    divisors: list[dict[str, float]] = field(default_factory=list)  # what each backward's loss was divided by
    constants: list[float] = field(default_factory=list)  # the plain numbers that a loss's sums were divided by
    rows: list[int] = field(default_factory=list)  # a hash of each row of the model's input
    outputs: list[int] = field(default_factory=list)  # the same of its output, if that is small
    draws: list[tuple[str, int]] = field(default_factory=list)  # of random numbers: the line, and a hash
    fed_by: list[str | None] = field(default_factory=list)  # for each backward, the key of the pass with its batch
    passes: list[Pass] = field(default_factory=list)  # those that have gone on, each from its start
    samples: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # by pass: index and hash
    lengths: dict[str, list[int]] = field(default_factory=dict)  # by dataset: all that len(loader) has given
    obstacle: str | None = None  # why nothing could be sketched


@dataclass
class Replay:
    """replay.json: what a reference repeats of the job. The job itself has an empty one."""

    passes: list[list[Pass]] = field(default_factory=list)  # for each rank of the reference
    lengths: dict[str, int] = field(default_factory=dict)  # by dataset: what len(loader) is to give
    rates: list[dict[str, float]] = field(default_factory=list)  # for each update, by parameter
    forecast_at: int | None = None  # the update at which the job has looked for its schedule's turns
    perturbation: float = 0.0  # a control moves each starting weight by up to this share, in its sign's direction


def encode(projections: Iterable[float]) -> str:
    return base64.b64encode(array("d", projections).tobytes()).decode()


def decode(text: str) -> "array[float]":
    return array("d", base64.b64decode(text))


def add_step(files: RankFiles, step: OptimizerStep) -> None:
    append_line(files.path("sketches", "jsonl"), to_json(step))


def read_steps(files: RankFiles) -> list[OptimizerStep]:
    lines = (line for block in read_blocks(files.path("sketches", "jsonl")) for line in parse_lines(block))
    return [
        OptimizerStep(
            **line | {"shards": [Shard(**each) for each in line["shards"]], "passes": _passes(line["passes"])}
        )
        for line in lines
    ]


def write_replay(folder: RunFolder, replay: Replay) -> None:
    write_atomically(folder.path / _REPLAY_FILE, to_json(replay))


def read_replay(folder: RunFolder) -> Replay | None:
    data: Any = read_json(folder.path / _REPLAY_FILE)
    return Replay(**data | {"passes": list(map(_passes, data["passes"]))}) if data else None


def is_verification(folder: RunFolder) -> bool:
    return (folder.path / _REPLAY_FILE).exists()


def _passes(entries: Iterable[dict[str, Any]]) -> list[Pass]:
    return [Pass(**entry) for entry in entries]
