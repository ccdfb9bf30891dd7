"""What the JSON files of a run folder hold."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ddp_lab.core.errors import InvalidInput, Unsupported

FORMAT_VERSION = 1
Status = Literal["passed", "failed", "invalid", "unsupported", "interrupted", "inconclusive"]
Reason = Literal["finished", "failed", "hung", "interrupted"]
T = TypeVar("T")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None: it could not run here
    detail: str
    step: int | None = None
    known_bug: bool = False  # it failed just as a library is known to

    @property
    def fails_job(self) -> bool:
        return self.passed is False and not self.known_bug


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Literal["error", "warning"]
    message: str
    advice: str = ""
    ranks: list[int] = field(default_factory=list)  # empty when the evidence singles nobody out
    hosts: list[str] = field(default_factory=list)
    step: int | None = None
    where: str | None = None  # file:line in the user's code
    cause: str | None = None  # one of a few names, where a kind has several causes
    evidence: list[str] = field(default_factory=list)
    pattern: str | None = None  # what a difference from the reference looks like, if that is known


@dataclass(frozen=True)
class Coverage:
    """Which of the diagnosis's checks had something to go on."""

    checked: list[str]
    not_checked: dict[str, str]  # and why

    def __str__(self) -> str:
        reasons = dict.fromkeys(self.not_checked.values())
        gaps = [
            f"{', '.join(name for name, why in self.not_checked.items() if why == each)} ({each})" for each in reasons
        ]
        return f"checked: {', '.join(self.checked) or 'nothing'}" + (
            f"; not checked: {', '.join(gaps)}" if gaps else ""
        )


@dataclass(frozen=True)
class Result:
    """result.json: the conclusion."""

    status: Status
    workload: str
    world_size: int
    backend: str
    launcher: str
    precision: str
    label: str = ""
    device: str | None = None
    error: str | None = None  # why the job was invalid or unsupported
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    drill: dict[str, Any] | None = None
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    exit_status: int | None = None  # of the user's own command
    coverage: Coverage | None = None  # None: the job was refused
    format_version: int = FORMAT_VERSION


@dataclass
class Report:
    """report_rank{r}.json: what one rank has to say beyond its steps."""

    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: Literal["invalid", "unsupported"] | None = None
    error: str | None = None
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @classmethod
    def of_refusal(cls, error: InvalidInput | Unsupported) -> "Report":
        return cls(refusal="unsupported" if isinstance(error, Unsupported) else "invalid", error=str(error))


@dataclass(frozen=True)
class Sighting:
    """A line of findings.jsonl: what the supervisor saw while the job ran."""

    time: float
    finding: Finding


@dataclass(frozen=True)
class Firing:
    """fault_rank{r}.json: an injected fault struck. Only the drill's scoring reads it."""

    time: float
    step: int


@dataclass(frozen=True)
class Exit:
    """exit_rank{r}.json: how a rank's process ended."""

    time: float
    code: int  # negative: ended by that signal
    stopped_at: float | None = None  # when the supervisor or the launcher told it to stop
    out_of_memory: bool = False  # the kernel killed a process for memory just then
    is_guess: bool = False  # it ended without a word, and its status could not be read


@dataclass(frozen=True)
class Exiting:
    """exiting_rank{r}.json: the status that a script is about to exit with, by its own word."""

    time: float
    code: int | None  # None: it cannot tell
    is_early: bool = False  # the lab ends it after the job's steps


@dataclass(frozen=True)
class World:
    """world.json: one of the jobs that the user's own command has started, as its first rank saw it."""

    size: int
    address: str  # where its ranks meet
    program: str  # a hash of that rank's directory and command line


@dataclass(frozen=True)
class Ending:
    """supervisor.json: why the supervisor let go of the job."""

    time: float
    reason: Reason
    wall_s: float = 0.0
    launcher_error: str | None = None
    scheduler: str | None = None  # how and why the scheduler ended the job, if it did
    exit_status: int | None = None  # of the user's own command
    is_witnessed: bool = False  # a script's launcher was seen to end, and after all its ranks


@dataclass(frozen=True)
class Contact:
    """contact.json: whom the supervisor has not heard from, where ranks may be on other hosts."""

    run_id: str
    absent: list[int] = field(default_factory=list)  # they never started
    absent_hosts: list[str] = field(default_factory=list)
    detail: list[str] = field(default_factory=list)  # what the launcher said about that
    lost: dict[str, float] = field(default_factory=dict)  # rank: the time of the last heartbeat that arrived


def restore(cls: type[T], data: Any, *, strict: bool = False) -> T:
    """A record from its JSON. Raises TypeError if that is something else, and if `strict` also for a wrong value."""
    if not isinstance(data, Mapping):
        raise TypeError(f"expected an object for {cls.__name__}")
    fields = (f for f in dataclasses.fields(cls) if f.name in data)  # type: ignore[arg-type]
    return cls(**{f.name: _restored(f.type, data[f.name], strict) for f in fields})


def _restored(kind: Any, value: Any, strict: bool) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return restore(kind, value, strict=strict)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _restored(inner[0], value, strict)
    if origin is list and isinstance(value, list):
        if inner[0] == float | None and all(x is None or (type(x) is float and math.isfinite(x)) for x in value):
            return value  # nearly all of a probe's file
        return [_restored(inner[0], item, strict) for item in value]
    if kind is float:
        fits = type(value) in (int, float) and math.isfinite(value)
    else:
        fits = value in inner if origin is Literal else type(value) is (origin or kind)
    if not fits and (strict or origin is list):
        raise TypeError(f"expected {kind}")
    return value
