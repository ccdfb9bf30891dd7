"""What was seen of a running job on one host, and the file that keeps it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ddp_lab.analysis.sources.reading import MOST_RANKS
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import write_atomically

_MARK = "ddp_lab_snapshot"
_MOST_BYTES = 32 * 2**20
T = TypeVar("T")


class Sample(NamedTuple):
    """One look at a rank's main thread."""

    stack: tuple[tuple[str, int, str], ...]  # file, line and function, from the innermost frame
    variables: int  # a checksum of the local ones, which tells one step from the next at the same line
    is_waiting: bool  # for other ranks, or for its GPU


class RankSamples(NamedTuple):
    rank: int
    pid: int
    samples: list[tuple[Sample, int]]  # each with how often it was seen, the commonest first; none without ptrace
    is_paused: bool = False
    gloo_groups: int = 0
    gloo_worked: bool = False  # it ran a collective meanwhile


class Member(NamedTuple):
    """Of a NCCL communicator."""

    host: str  # an address
    pid: int
    counts: dict[str, int] | None  # the collectives that it has launched, by operator; None: it did not answer


@dataclass(frozen=True)
class Snapshot:
    host: str
    job: str  # the same on all hosts of a job
    world_size: int
    time: float
    seconds: float
    ranks: list[RankSamples]
    exited: list[int]
    communicators: list[list[Member]]  # of all hosts, each in the order of its ranks
    nccl_worked: bool  # their counts rose meanwhile
    notes: list[str]


def save_snapshot(snapshot: Snapshot, folder: Path) -> Path:
    path = folder / f"stacks_{snapshot.host}_rank{snapshot.ranks[0].rank}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({_MARK: 1, **vars(snapshot)}) + "\n")
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from error
    return path


def is_snapshot(head: bytes) -> bool:
    return f'"{_MARK}"'.encode() in head[:64]


def load_snapshot(path: Path) -> Snapshot:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InvalidInput(f"{path} is larger than {_MOST_BYTES >> 20} MiB, the most for saved stacks.")
        return _restore(json.loads(path.read_bytes()))
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise InvalidInput(f"{path} is cut short or damaged. Save the stacks again.") from error


def _restore(data: dict[str, Any]) -> Snapshot:
    size = _below(MOST_RANKS + 1, data["world_size"])

    def sample(stack: list[Any], variables: int, is_waiting: bool) -> Sample:
        frames = tuple((_of(str, file), _of(int, line), _of(str, name)) for file, line, name in stack)
        return Sample(frames, _of(int, variables), _of(bool, is_waiting))

    def rank(number: int, pid: int, samples: list[Any], is_paused: bool, groups: int, worked: bool) -> RankSamples:
        seen = [(sample(*each), _of(int, times)) for each, times in samples]
        return RankSamples(_below(size, number), _of(int, pid), seen, bool(is_paused), _of(int, groups), bool(worked))

    def member(host: str, pid: int, counts: dict[str, int] | None) -> Member:
        known = None if counts is None else {op: _below(2**64, count) for op, count in counts.items()}
        return Member(_of(str, host), _of(int, pid), known)

    if not size or not data["ranks"] or not math.isfinite(data["time"] + data["seconds"]):
        raise ValueError
    return Snapshot(
        _of(str, data["host"]),
        _of(str, data["job"]),
        size,
        float(data["time"]),
        float(data["seconds"]),
        [rank(*each) for each in data["ranks"]],
        [_below(size, each) for each in data["exited"]],
        [[member(*each) for each in members] for members in data["communicators"]],
        bool(data["nccl_worked"]),
        [_of(str, note) for note in data["notes"]],
    )


def _of(kind: type[T], value: Any) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _below(limit: int, value: Any) -> int:
    if not 0 <= _of(int, value) < limit:
        raise ValueError
    return value
