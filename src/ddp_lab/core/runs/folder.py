"""The names of a run folder's files, and reading and writing each of them."""

import csv
import dataclasses
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some, warn
from ddp_lab.core.runs.events import Heartbeat
from ddp_lab.core.runs.files import (
    Tail,
    append_line,
    parse_lines,
    read_blocks,
    read_json,
    reserve,
    to_json,
    write_atomically,
    write_json,
)
from ddp_lab.core.runs.journal import list_journals
from ddp_lab.core.runs.records import (
    FORMAT_VERSION,
    Contact,
    Ending,
    Exit,
    Exiting,
    Firing,
    Report,
    Result,
    Sighting,
    World,
    restore,
)
from ddp_lab.core.secrets import Secrets

T = TypeVar("T")
JOB_FILE = "job.json"
SWEEP_FILE = "multirun.yaml"
WORLD_FILE = "world.json"
_UNGUARDED = "no_landlock_on_"
_RANK_RECORDS: dict[type, str] = {Report: "report", Firing: "fault", Exit: "exit", Exiting: "exiting"}


@dataclass(frozen=True)
class RankFiles:
    """The files of one rank."""

    folder: Path
    rank: int

    def path(self, stem: str, suffix: str) -> Path:
        return self.folder / f"{stem}_rank{self.rank}.{suffix}"

    @property
    def log(self) -> Path:
        return self.path("log", "txt")

    @property
    def steps(self) -> Path:
        return self.path("metrics", "jsonl")

    def reserve(self, kind: type[Exit | Exiting]) -> None:
        reserve(self.path(_RANK_RECORDS[kind], "json"), 2**10)

    def new_trace(self) -> Path:
        (self.folder / "traces").mkdir(exist_ok=True)
        return self.folder / "traces" / f"trace_rank{self.rank}.json"

    def write(self, record: Report | Firing | Exit | Exiting) -> None:
        self.write_json(_RANK_RECORDS[type(record)], record)

    def read(self, kind: type[T]) -> T | None:
        return _read_record(kind, self.path(_RANK_RECORDS[kind], "json"))

    def write_json(self, stem: str, data: Any) -> None:
        with _surviving_a_full_disk(self.folder):
            write_json(self.path(stem, "json"), Secrets(os.environ).scrub_values(json.loads(to_json(data))))

    def read_heartbeat(self) -> Heartbeat | None:
        heartbeats = [files.read_heartbeat() for files in list_journals(self.folder) if files.rank == self.rank]
        return max(filter(None, heartbeats), key=lambda heartbeat: heartbeat.time, default=None)

    def read_env(self) -> dict[str, Any]:
        return read_json(self.path("env", "json")) or {}

    def add_step(self, metrics: Mapping[str, Any]) -> None:
        with _surviving_a_full_disk(self.folder):
            append_line(self.steps, to_json(dict(metrics)))

    def open_steps(self) -> Callable[[str], None]:
        """A faster add_step for where it runs on the clock. It takes the line as JSON."""
        descriptor = -1
        with _surviving_a_full_disk(self.folder):
            descriptor = os.open(self.steps, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

        def add(line: str) -> None:
            try:
                os.write(descriptor, f"{line}\n".encode())
            except OSError as error:
                _warn_of_gaps(self.folder, error.strerror)

        return add

    def follow_steps(self) -> Tail:
        return Tail(self.steps)

    def read_steps(self, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
        for block in read_blocks(self.steps, last_bytes):
            yield from (line for line in parse_lines(block) if isinstance(line, dict) and "step" in line)

    def last_step(self) -> int | None:
        steps = (line["step"] for line in self.read_steps(last_bytes=2**14))
        return max((step for step in steps if isinstance(step, int)), default=None)

    def add_row(self, stem: str, row: Mapping[str, Any]) -> None:
        """Append to a CSV table. Flags become 0 or 1, and None an empty cell."""
        with (
            _surviving_a_full_disk(self.folder),
            self.path(stem, "csv").open("a", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            if file.tell() == 0:
                writer.writerow(row)
            writer.writerow(int(value) if isinstance(value, bool) else value for value in row.values())


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def rank(self, rank: int) -> RankFiles:
        return RankFiles(self.path, rank)

    @contextmanager
    def pinned(self) -> Iterator["RunFolder"]:
        """For this process: the same folder wherever it is moved, and never another that takes its name."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield RunFolder(Path(f"/proc/self/fd/{descriptor}"))
        finally:
            os.close(descriptor)

    @property
    def launcher_log(self) -> Path:
        return self.path / "log_launcher.txt"

    def write_launcher_file(self, name: str, text: str) -> Path:
        write_atomically(self.path / name, text)
        return self.path / name

    def node_log(self, node: int) -> Path:
        return self.path / f"log_node{node}.txt"

    def ranks_with_steps(self) -> list[int]:
        names = (re.fullmatch(r"metrics_rank(\d+)\.jsonl", path.name) for path in self.path.iterdir())
        return sorted(int(match[1]) for match in names if match)

    def write_hydra(self, subfolder: str, files: Mapping[str, str]) -> None:
        (self.path / subfolder).mkdir(parents=True, exist_ok=True)
        for stem, text in files.items():
            (self.path / subfolder / f"{stem}.yaml").write_text(text, encoding="utf-8")

    def read_hydra(self) -> dict[str, str]:
        """The texts of the composed config and of its overrides."""
        paths = [self.path / ".hydra" / f"{stem}.yaml" for stem in ("config", "overrides")]
        return {path.stem: path.read_text(encoding="utf-8") for path in paths if path.exists()}

    def write_job(self, job: Mapping[str, Any]) -> None:
        write_json(self.path / JOB_FILE, {"format_version": FORMAT_VERSION, **job})

    def read_job(self) -> dict[str, Any]:
        """The job as plain data. Nothing that it names is imported or run."""
        job = read_json(self.path / JOB_FILE)
        if job is None or not isinstance(job.get("world_size"), int):
            raise InvalidInput(f"{self.path} has no readable {JOB_FILE}. Give the folder of a ddp_lab run.")
        version = job.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise InvalidInput(
                f"{self.path} has format version {version}, and this ddp_lab reads {FORMAT_VERSION}. Upgrade ddp_lab."
            )
        return job

    def reserve_conclusion(self) -> None:
        reserve(self.path / "supervisor.json", 2**12)
        reserve(self.path / "result.json", 2**15)

    def write_ending(self, ending: Ending) -> None:
        write_json(self.path / "supervisor.json", ending)

    def read_ending(self) -> Ending | None:
        return _read_record(Ending, self.path / "supervisor.json")

    def write_contact(self, contact: Contact) -> None:
        write_json(self.path / "contact.json", contact)

    def read_contact(self) -> Contact | None:
        return _read_record(Contact, self.path / "contact.json")

    def read_world(self) -> World | None:
        return _read_record(World, self.path / WORLD_FILE)

    def has_ended_early(self, world_size: int) -> bool:
        """Whether all ranks of a script have run the job's steps."""
        return all((word := self.rank(rank).read(Exiting)) and word.is_early for rank in range(world_size))

    def heartbeat_age_s(self) -> float:
        """Of the newest one, by the file system's clock against this host's."""
        with suppress(OSError, ValueError):
            return time.time() - max(files.heartbeat.stat().st_mtime for files in list_journals(self.path))
        return math.inf

    def refresh(self) -> None:
        """Make NFS forget that a file was missing here, or that the folder itself was."""
        for folder in (self.path.parent, self.path):
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY))

    def count_exits(self) -> int:
        return sum(name.startswith("exit_rank") for name in os.listdir(self.path))

    def add_sighting(self, sighting: Sighting) -> None:
        append_line(self.path / "findings.jsonl", to_json(sighting))

    def follow_sightings(self) -> Callable[[], list[Sighting]]:
        """A function that returns those added since its last call."""
        tail = Tail(self.path / "findings.jsonl")

        def read() -> list[Sighting]:
            sightings = []
            for line in tail.read():
                with suppress(TypeError):
                    sightings.append(restore(Sighting, line))
            return sightings

        return read

    def read_sightings(self) -> list[Sighting]:
        return self.follow_sightings()()

    def add_unguarded_host(self, host: str) -> None:
        """The script's sandbox there lacks the kernel's help."""
        (self.path / f"{_UNGUARDED}{host}").touch()

    def sandbox_notes(self) -> list[str]:
        """Of this run and those inside its folder."""
        hosts = sorted({path.name.removeprefix(_UNGUARDED) for path in self.path.rglob(f"{_UNGUARDED}*")})
        note = "has no Landlock, so the script's shell commands and native libraries could really change your files."
        return [f"The kernel of {name_some(hosts)} {note}"] if hosts else []

    def write_result(self, result: Result) -> None:
        write_json(self.path / "result.json", {"format_version": FORMAT_VERSION, **dataclasses.asdict(result)})

    def read_result(self) -> Result | None:
        return _read_record(Result, self.path / "result.json")


def find_runs(paths: Iterable[str | Path], marks: Iterable[str] = (JOB_FILE,)) -> list[RunFolder]:
    """The runs in and below `paths`, each once, and a sweep's in the order of their numbers."""
    found: dict[Path, RunFolder] = {}
    for path in map(Path, paths):
        path = path.expanduser()
        if not path.is_dir():
            raise InvalidInput(f"{path} is not a folder. Give the folder of a run or of a sweep.")
        jobs = [path / JOB_FILE] if any((path / mark).exists() for mark in marks) else list(path.rglob(JOB_FILE))
        if not jobs:
            raise InvalidInput(f"{path} holds no run: there is no {JOB_FILE} in it or below it.")
        for job in sorted(jobs, key=_natural_order):
            found.setdefault(job.parent.resolve(), RunFolder(job.parent))
    return list(found.values())


@contextmanager
def _surviving_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _warn_of_gaps(folder, error.strerror)


def _warn_of_gaps(folder: Path, reason: str | None) -> None:
    warn(f"cannot write to {os.path.realpath(folder)} ({reason}). The job goes on, with gaps in its files.")


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _read_record(kind: type[T], path: Path) -> T | None:
    try:
        return restore(kind, read_json(path))
    except TypeError:
        return None
