"""Keeps a copy of one rank's files up to date in the run folder of another host."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import read_json, write_json
from ddp_lab.core.runs.folder import JOB_FILE, RankFiles, RunFolder

_PIECE_BYTES = 2**18
_FOLDERS = ("", "journal", "traces")
_GROWING = re.compile(r"\.(jsonl|csv)$|^log_rank")
_NODE_FILE = "node.json"


@dataclass(frozen=True)
class Piece:
    name: str  # within the run folder
    offset: int | None  # None: the file is gone
    is_last: bool = False  # of a file that is rewritten rather than appended to
    data: bytes = b""


def node_folder(wanted: Path, run_id: str, job: dict[str, object]) -> RunFolder:
    """The folder for a node that cannot see the supervisor's: at the same path, unless another run is there."""
    for path in (wanted, wanted.with_name(f"{wanted.name}-{run_id[:6]}"), Path.cwd() / f"ddp_lab-{run_id[:6]}"):
        has_job = (path / JOB_FILE).exists()  # asked first, since this node's other ranks write it second
        if (mark := read_json(path / _NODE_FILE)) == {"run_id": run_id} or not (mark or has_job):
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)
                write_json(path / _NODE_FILE, {"run_id": run_id})
                RunFolder(path).write_job(job)
                return RunFolder(path)
    raise InvalidInput(f"This node can write neither to {wanted} nor to {Path.cwd()}. Choose another output_root.")


def run_id_of(folder: RunFolder) -> str | None:
    contact = folder.read_contact()
    return contact.run_id if contact else (read_json(folder.path / _NODE_FILE) or {}).get("run_id")


class Changes:
    """What one rank has written since the last look."""

    def __init__(self, files: RankFiles) -> None:
        self._files = files
        self._sent: dict[str, tuple[int, int]] = {}  # each file's size and time

    def look(self) -> dict[str, tuple[int, int]]:
        """On NFS, asking for a file's size also writes it back, so that the supervisor sees it."""
        found = {}
        for folder in _FOLDERS:
            with suppress(OSError):
                names = [os.path.join(folder, name) for name in os.listdir(self._files.folder / folder)]
                for name in filter(lambda name: _belongs(name, self._files.rank), names):
                    with suppress(OSError):
                        status = (self._files.folder / name).stat()
                        found[name] = status.st_size, status.st_mtime_ns
        return found

    def pieces(self) -> Iterator[Piece]:
        before, self._sent = self._sent, self.look()
        # A rank's exit or its leaving must not arrive before the collectives that it issued first.
        for name in sorted(self._sent, key=lambda name: (name.startswith("exit_"), "facts" in name)):
            if self._sent[name] != before.get(name):
                with suppress(OSError):
                    yield from self._read(name, before.get(name, (0, 0))[0], self._sent[name][0])
        yield from (Piece(name, None) for name in before.keys() - self._sent.keys())

    def _read(self, name: str, sent: int, size: int) -> Iterator[Piece]:
        grows = bool(_GROWING.search(name))
        with (self._files.folder / name).open("rb") as file:
            offset = file.seek(sent if grows else 0)
            while True:
                data = file.read(min(_PIECE_BYTES, max(0, size - offset)) if grows else _PIECE_BYTES)
                yield Piece(name, offset, not grows and len(data) < _PIECE_BYTES, data)
                if len(data) < _PIECE_BYTES:
                    return
                offset += len(data)


def apply_piece(files: RankFiles, piece: Piece) -> None:
    """A rank can write its own files only."""
    if not _belongs(piece.name, files.rank):
        raise ValueError(f"{piece.name} is no file of rank {files.rank}")
    path = files.folder / piece.name
    if piece.offset is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(piece.offset)
        file.write(piece.data)
        if piece.is_last:
            file.truncate()


def _belongs(name: str, rank: int) -> bool:
    return bool(re.fullmatch(rf"(journal/|traces/)?(\w[\w-]*_)?rank{rank}(\.\w+)+", name))
