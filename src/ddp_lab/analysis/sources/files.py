"""Tells logs, dumps and saved stacks apart by their content, and reads them all."""

import codecs
import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ddp_lab.analysis.sources.dumps import is_dump, read_dumps
from ddp_lab.analysis.sources.logs.cutter import Logs
from ddp_lab.analysis.sources.logs.lines import MOST_BYTES, Origin, Scanner, too_large
from ddp_lab.analysis.sources.logs.parser import Parser
from ddp_lab.analysis.sources.logs.ranks import readings_of
from ddp_lab.analysis.sources.reading import Reading
from ddp_lab.analysis.sources.sandbox import GZIP
from ddp_lab.analysis.sources.stacks import is_snapshot, read_snapshots
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some
from ddp_lab.core.runs.files import read_json
from ddp_lab.core.runs.folder import JOB_FILE
from ddp_lab.core.runs.journal import list_journals

STANDARD_INPUT, MOST_FILES = "-", 200_000
_HEAD_BYTES, _BLOCK_BYTES = 4096, 2**20
_OF_A_RANK = re.compile(r"(.*)/attempt_(\d{1,6})/(\d{1,4})/[^/]+")  # torchrun --log-dir
_NO_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
# In a folder these are passed over unread. They quote tracebacks, or are large, and are no logs.
_NO_LOGS = (".py", ".ipynb", ".md", ".rst", ".html", ".sh", ".csv", ".tsv", ".yaml", ".yml", ".toml")


@dataclass
class Found:
    logs: list[Reading] = field(default_factory=list)  # one for each attempt, oldest first
    dumps: list[Reading] = field(default_factory=list)  # one for each job, oldest first
    stacks: list[Reading] = field(default_factory=list)  # one at most
    notes: list[str] = field(default_factory=list)


class _Foreign(InvalidInput):
    """A file is nothing that a job leaves behind."""


def holds_runs(name: str) -> bool:
    """Whether it is the lab's own folder of a run, or one above that. Other programs write a job.json too."""
    path = Path(os.path.expanduser(name))
    if not os.path.isdir(path):
        return False
    jobs = (read_json(file) for file in _files_in(path) if file.name == JOB_FILE)
    return bool(list_journals(path)) or any(job is None or {"workload", "world_size"} <= job.keys() for job in jobs)


def read_paths(paths: Sequence[str]) -> Found:
    """A file that is named must be readable. In a folder, one must be."""
    reader = _Reader()
    for name in dict.fromkeys(paths):
        path = Path(os.path.expanduser(name))
        if not os.path.isdir(path):
            reader.read(path)
            continue
        files, passed_over = _files_in(path), []
        for file in files:
            try:
                if file.suffix in _NO_LOGS:
                    raise _Foreign
                reader.read(file)
            except _Foreign:
                passed_over.append(str(file.relative_to(path)))
            except InvalidInput as error:
                passed_over.append(str(file.relative_to(path)))
                reader.notes.append(str(error))
        if len(passed_over) == len(files):
            holds = f", only {name_some(passed_over)}" if files else ""
            raise InvalidInput(" ".join([f"{path} holds no run, log or dump{holds}.", *reader.notes[:3]]))
    return reader.found()


def _files_in(folder: Path) -> list[Path]:
    everything = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    files = list(itertools.islice(everything, MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise InvalidInput(f"{folder} holds over {MOST_FILES:,} files. Give the job's own logs and dumps.")
    return sorted(filter(os.path.isfile, files), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(12), str(file)))


class _Reader:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._logs, self._seen = Logs(), set[str]()
        self._dumps, self._snapshots = list[Path](), list[Path]()

    def found(self) -> Found:
        if self._logs.dropped:
            self.notes.append(f"The {self._logs.dropped} oldest attempts were left out.")
        found = Found(
            readings_of(self._logs), [], [read_snapshots(self._snapshots)] if self._snapshots else [], self.notes
        )
        try:
            found.dumps = read_dumps(self._dumps) if self._dumps else []
        except InvalidInput as error:
            if not (found.logs or found.stacks):
                raise
            found.notes += str(error).splitlines()
        return found

    def read(self, path: Path) -> None:
        is_piped = str(path) == STANDARD_INPUT
        name = "standard input" if is_piped else str(path)
        try:
            if (real := os.path.realpath(path)) in self._seen:
                return
            with open(sys.stdin.fileno() if is_piped else path, "rb", closefd=not is_piped) as file:
                if os.fstat(file.fileno()).st_size > MOST_BYTES and _is_text(file.peek(_HEAD_BYTES)):
                    raise too_large(name)
                self._read_open(path, name, file)
            self._seen.add(real)
        except OSError as error:
            raise InvalidInput(f"{name} cannot be read: {error.strerror or error}.") from error

    def _read_open(self, path: Path, name: str, file: io.BufferedReader) -> None:
        is_gzipped = file.peek(2).startswith(GZIP)
        blocks = self._blocks(name, gzip.GzipFile(fileobj=file) if is_gzipped else file)
        head = next(blocks, b"")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
            texts = codecs.iterdecode(itertools.chain([head], blocks), "utf-16", "replace")
            blocks = (text.encode() for text in texts)
            head = next(blocks, b"")
        if is_dump(head[:_HEAD_BYTES]):
            if not path.is_file():
                raise InvalidInput(f"{name} is a flight-recorder dump. Give it as a file named for its rank.")
            self._dumps.append(path)
            return
        if is_snapshot(head) and not is_gzipped and path.is_file():
            self._snapshots.append(path)
            return
        blocks = itertools.chain([head], blocks)
        of_a_rank = _OF_A_RANK.fullmatch(os.path.abspath(path))
        if of_a_rank and not head:  # that a rank wrote nothing is worth knowing
            blocks = iter([b"\n"])
        elif not _is_text(head[:_HEAD_BYTES]):
            raise _Foreign(f"{name} is {'neither a log nor a flight-recorder dump' if head else 'empty'}.")
        elif _ends_lines_with_returns(head):
            blocks = (block.replace(b"\r", b"\n") for block in blocks)
        scanner = Scanner(name, Origin(of_a_rank[1], local=int(of_a_rank[3])) if of_a_rank else Origin(name))
        parser = Parser(self._logs, name, int(of_a_rank[2]) if of_a_rank else None)
        if not parser.read(scanner, _recorded_error(head) or blocks):
            raise _Foreign(
                f"{name} is neither a job's log nor a flight-recorder dump: it has no line of torch, of a launcher or "
                "of training, and no failure."
            )
        if lines := scanner.skipped:
            self.notes.append(f"{name} has so many errors that lines {lines.start} to {lines.stop} were only skimmed.")

    def _blocks(self, name: str, file: io.BufferedIOBase | IO[bytes]) -> Iterator[bytes]:
        block = b""
        try:
            while part := file.read1(_BLOCK_BYTES) if isinstance(file, gzip.GzipFile) else file.read(_BLOCK_BYTES):
                if len(block := block + part) >= _BLOCK_BYTES:
                    yield block
                    block = b""
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.notes.append(f"{name} is cut short or damaged, so only its start was read.")
        yield block


def _is_text(head: bytes) -> bool:
    """A log may hold stray bytes, and runs of zeros where a file system lost a write."""
    text = head.replace(b"\0" * 16, b"")
    return bool(text.strip(b"\0")) and len(text.translate(None, _NO_TEXT + b"\0")) > 0.95 * len(text)


def _ends_lines_with_returns(head: bytes) -> bool:
    """Unless a progress bar, which begins with one, fills the whole head."""
    is_a_bar = head.startswith(b"\r") and len(head) >= _BLOCK_BYTES // 2
    has_no_other = b"\n" not in head.rstrip() and b"\r" in head.rstrip() and not is_a_bar
    return has_no_other or re.search(rb'call last\):\r[^\r\n]{0,300}File "', head) is not None


def _recorded_error(head: bytes) -> Iterable[bytes] | None:
    """The traceback in torchrun's error.json."""
    try:
        if head.startswith(b'{"message"'):
            return [json.loads(head)["message"]["extraInfo"]["py_callstack"].encode(errors="replace")]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return None
