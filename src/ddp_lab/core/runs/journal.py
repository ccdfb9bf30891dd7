"""Writes and reads the journals, which stand in journal/ as rank{r}.{pid}.PART.

    facts.jsonl      what is kept for good
    {n}.jsonl        the events, in segments of which only the newest are kept
    pulse.json       the last heartbeat
    stack.txt        what faulthandler wrote at a fatal signal, or while the heartbeat stood still
    paused           exists while the process is stopped by a signal

A record is handed to the kernel before the next line of Python runs, so SIGKILL cannot lose it.
"""

import fcntl
import functools
import json
import os
import re
import signal
import sys
import threading
import time
import typing
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ddp_lab.core.frames import raised_by_signal
from ddp_lab.core.runs.events import Event, Fact, Group, Heartbeat, Issue, StepEnd
from ddp_lab.core.runs.files import parse_lines

T = TypeVar("T")
SEGMENT_BYTES, SEGMENTS, FACT_BYTES = 8 * 2**20, 4, 8 * 2**20
STACK_SIGNAL = signal.SIGURG  # asks a rank for its stack; ignored by default, so harmless wherever it arrives
_HEARTBEAT_BYTES = 4096  # always written whole, so that it still fits when the disk has filled up
_FIRST_DESCRIPTOR = 100  # the low numbers are the first that a script gets, or takes for its standard streams
# A record is stored under its class's name, unless that has changed since format 1.
_NAMES = {kind: kind.__name__ for kind in (*typing.get_args(Fact), *typing.get_args(Event))} | {Heartbeat: "Pulse"}
_KINDS: dict[str, Any] = {name: kind for kind, name in _NAMES.items()}
_STEP_END = b'["StepEnd",%.6f,%d,%.3f,%.3f,%.3f,%.3f,%.3f,%.3f,%.3f,%.1f,%d,%b,%d,%b,%b%b]\n'
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class JournalFiles:
    folder: Path  # the run's
    rank: int
    pid: int

    def path(self, part: str) -> Path:
        return self.folder / "journal" / f"rank{self.rank}.{self.pid}.{part}"

    @property
    def heartbeat(self) -> Path:
        return self.path("pulse.json")

    @property
    def paused(self) -> Path:
        return self.path("paused")

    def mark_paused(self, paused: bool) -> None:
        with suppress(OSError):
            self.paused.parent.mkdir(exist_ok=True)
            self.paused.touch() if paused else self.paused.unlink()

    def read_heartbeat(self) -> Heartbeat | None:
        return next(iter(_records(_read(self.heartbeat).strip()).get(Heartbeat, ())), None)


@dataclass(frozen=True, slots=True)
class Form:
    """The lines of a collective that comes again and again, with blanks for what changes."""

    group: str
    op: str
    role: str
    where: str | None
    thread: str | None
    on_gpu: bool
    is_async: bool
    issue: bytes
    done: bytes


def form_of(
    group: str,
    op: str,
    shape: str,
    dtype: str,
    argument: str,
    role: str,
    where: str | None,
    handling: str | None,
    thread: tuple[str, str | None] | None = None,
    on_gpu: bool = False,
    details: tuple[object, ...] = (),
) -> Form:
    """The arguments are an Issue's fields. `thread` is its name and origin, and `details` are all later ones."""

    def fixed(*values: object) -> str:
        return _encode(values)[1:-1].replace("%", "%%")

    # Times are whole numbers with an exponent, since a float takes much longer to print.
    rest: tuple[Any, ...] = (*(thread or (None, None)), *details) if details else thread or ()
    what, origin = fixed(op, shape, dtype, argument, role), fixed(where, handling, *rest)
    issue, done = f'["Issue",%de-9,{fixed(group)},%d,{what},%d,{origin}]\n', f'["Done",%de-9,{fixed(group)},%d,%b]\n'
    is_async = Issue(0.0, group, 0, op, shape, dtype, argument, role, 0, where, handling, *rest).is_async
    return Form(group, op, role, where, thread[0] if thread else None, on_gpu, is_async, issue.encode(), done.encode())


class JournalWriter:
    """Raises no error of its own: after the first failure it warns, and from then on only the heartbeat is tried."""

    def __init__(self, files: JournalFiles) -> None:
        self.files, self.broken = files, False
        self._lock = threading.RLock()
        self.issued: dict[str, int] = {}  # the last seq in each group
        self._unwritten = b""
        self._segment = self._segment_bytes = self._fact_bytes = 0
        self._facts = self._events = self._heartbeat = self.stack = -1
        self._opened: dict[int, os.stat_result] = {}
        try:
            files.heartbeat.parent.mkdir(exist_ok=True)
            self._heartbeat = self._open("pulse.json", append=False)
            self._facts, self._events, self.stack = map(self._open, ("facts.jsonl", "0.jsonl", "stack.txt"))
        except OSError as error:
            self.give_up(error)

    def fact(self, record: Fact) -> None:
        self.flush()
        if self._fact_bytes < FACT_BYTES:
            self._fact_bytes += self._append(self._facts, _line(record))
        else:
            self.give_up("the job has too many groups or models")

    def event(self, record: Event) -> None:
        with self._lock:
            self._write_events(_line(record))

    # Between two matrix products the caches are cold, and every call counts. So the most frequent
    # records are formatted by hand, and a completion travels with the next write or heartbeat.

    def issue(self, form: Form, step: int) -> int:
        """Write the Issue of its group's next collective, and return its seq."""
        with self._lock:
            seq = self.issued[form.group] = self.issued.get(form.group, 0) + 1
            self._write_events(form.issue % (time.time_ns(), seq, step))
        return seq

    def done(self, form: Form, seq: int, arrival_ms: float | None) -> None:
        arrival = b"null" if arrival_ms is None else b"%de-3" % (arrival_ms * 1e3)
        with self._lock:
            self._unwritten += form.done % (time.time_ns(), seq, arrival)

    def step(self, record: StepEnd) -> None:
        group, elements, fingerprint, where, *last = record[11:]
        inputs = (_text(group), elements, b"%d" % fingerprint if fingerprint else b"null", _text(where))
        split = b"" if last.count(None) == len(last) else b"," + _encode(last)[1:-1].encode()
        with self._lock:
            self._write_events(_STEP_END % (*record[:11], *inputs, split))

    def flush(self) -> None:
        with self._lock:
            if self._unwritten:
                self._write_events(b"")

    def _write_events(self, lines: bytes) -> None:
        """With the lock held."""
        lines, self._unwritten = self._unwritten + lines, b""
        self._segment_bytes += self._append(self._events, lines)
        if self._segment_bytes >= SEGMENT_BYTES:
            self._rotate()

    def heartbeat(self, record: Heartbeat) -> None:
        self._check_descriptors()
        self.flush()
        line = _line(record._replace(fact_bytes=self._fact_bytes)).ljust(_HEARTBEAT_BYTES)
        with suppress(OSError):
            os.pwrite(self._heartbeat, line, 0)
            os.ftruncate(self._heartbeat, len(line))
            if os.fstat(self.stack).st_size:  # from a pause that is over
                os.ftruncate(self.stack, 0)

    def close(self) -> None:
        self.flush()
        self.broken = True
        for descriptor in self._forget_descriptors():
            os.close(descriptor)

    def give_up(self, reason: object) -> None:
        if not self.broken:
            self.broken = True
            _warn(f"ddp_lab: rank {self.files.rank} stops recording, and the job goes on: {reason}\n")

    def _append(self, descriptor: int, lines: bytes) -> int:
        if self.broken:
            return 0
        try:
            written = os.write(descriptor, lines)
        except OSError as error:
            self._failed(error)
            return 0
        if written < len(lines):
            self.give_up("the disk is full")
        return written

    def _failed(self, error: OSError) -> None:
        self.give_up(error)
        if raised_by_signal(error):  # such as an alarm's TimeoutError, which is the script's
            raise error

    def _rotate(self) -> None:
        self._segment, self._segment_bytes = self._segment + 1, 0
        try:
            self.files.path(f"{self._segment - SEGMENTS}.jsonl").unlink(missing_ok=True)
            previous, self._events = self._events, self._open(f"{self._segment}.jsonl")
            del self._opened[previous]
            os.close(previous)
        except OSError as error:
            self._failed(error)

    def _open(self, part: str, *, append: bool = True) -> int:
        lowest = os.open(self.files.path(part), os.O_WRONLY | os.O_CREAT | (os.O_APPEND if append else 0), 0o666)
        try:
            descriptor = fcntl.fcntl(lowest, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)
        finally:
            os.close(lowest)
        self._opened[descriptor] = os.fstat(descriptor)
        return descriptor

    def _check_descriptors(self) -> None:
        """After a script has closed all its descriptors, the journal's numbers may come to mean the script's files."""
        with self._lock:
            with suppress(OSError):
                if all(os.path.samestat(os.fstat(number), opened) for number, opened in self._opened.items()):
                    return
            self.give_up("its files were closed")
            self._forget_descriptors()

    def _forget_descriptors(self) -> list[int]:
        descriptors, self._opened = list(self._opened), {}
        self._facts = self._events = self._heartbeat = self.stack = -1
        return descriptors


def _warn(text: str) -> None:
    """Past sys.stderr, whose buffer would keep what cannot be written and so change the exit status.

    It has a thread of its own, because a pipe may be full, or may have no reader and send SIGPIPE.
    """

    def write(descriptor: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):
            os.write(descriptor, text.encode(errors="replace"))

    with suppress(ValueError, RuntimeError):  # stderr is closed; no thread can start
        if sys.__stderr__ is not None:
            writer = threading.Thread(target=write, args=(sys.__stderr__.fileno(),), daemon=True)
            writer.start()
            writer.join(0.2)


def _line(record: Fact | Event | Heartbeat) -> bytes:
    return f"{_encode([_NAMES[type(record)], *record])}\n".encode()


@functools.lru_cache(maxsize=4096)
def _text(value: str | None) -> bytes:
    return _encode(value).encode()


@dataclass
class Journal:
    """One process's facts, and its newest events."""

    records: dict[type, list[Any]] = field(default_factory=dict)
    heartbeat: Heartbeat | None = None
    stack: str = ""
    paused: bool = False
    whole: bool = True  # no older events were dropped or left unread
    torn: bool = False  # records that were written are missing, so the absence of one proves nothing

    def all(self, kind: type[T]) -> list[T]:
        return self.records.get(kind, [])

    def last(self, kind: type[T]) -> T | None:
        records = self.records.get(kind)
        return records[-1] if records else None

    def forget_after(self, time: float) -> None:
        for records in self.records.values():
            while records and getattr(records[-1], "time", 0.0) > time:
                records.pop()


def list_journals(folder: Path) -> dict[JournalFiles, list[int]]:
    """Each journal of a run, with the numbers of its segments in order."""
    found: dict[JournalFiles, list[int]] = defaultdict(list)
    with suppress(OSError):
        for name in os.listdir(folder / "journal"):
            if match := re.fullmatch(r"rank(\d+)\.(\d+)\.(?:(\d+)\.jsonl|.+)", name):
                found[JournalFiles(folder, int(match[1]), int(match[2]))] += [int(match[3])] if match[3] else []
    return {files: sorted(segments) for files, segments in found.items()}


def bytes_written(files: JournalFiles, segments: list[int]) -> int:
    """Of events, since the start. It is exact to a line a segment."""
    with suppress(OSError, IndexError):
        return segments[-1] * SEGMENT_BYTES + files.path(f"{segments[-1]}.jsonl").stat().st_size
    return 0


def read_journal(files: JournalFiles, segments: Iterable[int], window_bytes: int) -> Journal:
    """The facts, and the events in the last `window_bytes`."""
    promise = files.read_heartbeat()  # first, so that all it counts was written before the rest is read
    chunks, whole = [], False
    for number in sorted(segments, reverse=True):
        data = _read(files.path(f"{number}.jsonl"), last=window_bytes)
        window_bytes -= len(data)
        whole = number == 0 and window_bytes > 0
        chunks.append(data if window_bytes > 0 else data.partition(b"\n")[2])
        if window_bytes <= 0:
            break
    chunks.append(facts := _read(files.path("facts.jsonl")))
    stack = _read(files.path("stack.txt"), last=2**16).decode(errors="replace")
    records = _records(b"".join(map(_whole_lines, reversed(chunks))))
    journal = Journal(records, files.read_heartbeat(), stack, files.paused.exists(), whole)
    lines = sum(chunk.count(b"\n") + (chunk[-1:] not in b"\n") for chunk in chunks)
    journal.torn = (
        promise is None
        or len(facts) < promise.fact_bytes
        or sum(map(len, records.values())) < lines
        or _lacks_collectives(journal, promise, is_windowed=window_bytes <= 0)
    )
    return journal


def _lacks_collectives(journal: Journal, promise: Heartbeat, *, is_windowed: bool) -> bool:
    """Whether the heartbeat counts collectives, or groups, that the journal does not hold."""
    groups = {group.name for group in journal.all(Group)}
    last = {issue.group: issue.seq for issue in journal.all(Issue)}
    return any(
        name.partition("/")[0] not in groups or last.get(name, seq if is_windowed else 0) < seq
        for name, seq in promise.issued.items()
    )


def _read(path: Path, last: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            if last is not None:
                file.seek(max(0, file.seek(0, os.SEEK_END) - last))
            return file.read(last)
    except OSError:
        return b""


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


def _records(data: bytes) -> dict[type, list[Any]]:
    records = defaultdict(list)
    for line in parse_lines(data):
        try:
            kind = _KINDS[line[0]]
            records[kind].append(kind(*line[1:]))
        except (TypeError, LookupError):
            continue
    return dict(records)
