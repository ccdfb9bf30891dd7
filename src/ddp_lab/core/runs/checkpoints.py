"""A run's checkpoints: checkpoints/step_NNNNNNNN/, each with state.pt and the checkpoint.json that vouches for it.
A sharded strategy adds the folder shards/.

A checkpoint gets its name by one rename, once all of it is on the disk, and loses it by another before it is deleted.
So whenever the writer is killed, every folder of that name is whole.
"""

import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.files import read_json, to_json

CHECKPOINT_VERSION = 2  # of one with shards; any other is written as version 1, which earlier releases read
FOLDER, _MANIFEST, _STATE, _SHARDS = "checkpoints", "checkpoint.json", "state.pt", "shards"
_PIECE_BYTES, _SYNC_BYTES = 2**24, 2**28
Sums = dict[str, list[int]]  # each file's size and CRC-32, by its name


class Damaged(InvalidInput):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Manifest:
    step: int  # the updates that are done, and so the index of the next
    time: float  # when the last of them ended
    config: dict[str, Any]  # of the job that wrote it, with keys as on the command line
    state_bytes: int
    state_crc32: int
    shards: Sums = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def state_file(self) -> Path:
        return self.path / _STATE

    @property
    def shards(self) -> Path:
        return self.path / _SHARDS


class StateWriter:
    """A file that sums what it is given, and shows signs of life while a large state goes to a slow disk."""

    def __init__(self, file: IO[bytes], on_progress: Callable[[], None]) -> None:
        self._file, self._on_progress = file, on_progress
        self.size = self.crc32 = self._synced = 0
        self.error: OSError | None = None  # torch.save would turn it into one that names no cause

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        for start in range(0, len(view) if self.error is None else 0, _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            self.size, self.crc32 = self.size + len(piece), zlib.crc32(piece, self.crc32)
            try:
                self._file.write(piece)
                if self.size - self._synced >= _SYNC_BYTES:
                    _sync(self._file)
                    self._synced = self.size
            except OSError as error:
                self.error = error
                break
            self._on_progress()
        return len(view)

    def flush(self) -> None:
        pass


def shards_of_draft(run: Path, step: int) -> Path:
    return _draft(run, step) / _SHARDS


def start_draft(run: Path, step: int, *, with_shards: bool = False) -> None:
    shutil.rmtree(_draft(run, step), ignore_errors=True)
    (shards_of_draft(run, step) if with_shards else _draft(run, step)).mkdir(parents=True)


def seal(folder: Path, names: Iterable[str], on_progress: Callable[[], None]) -> Sums:
    """Brings these files of a draft's shards onto the disk, and sums them."""
    sums = {}
    for name in names:
        with (folder / name).open("rb") as file:
            sums[name] = _sum(file, on_progress)
            os.fsync(file.fileno())
    _sync_folder(folder)
    return sums


def write_checkpoint(
    run: Path,
    step: int,
    config: dict[str, Any],
    save: Callable[[StateWriter], None],
    on_progress: Callable[[], None],
    shards: Sums | None = None,
) -> Checkpoint:
    """Raises OSError, and then leaves nothing behind. `shards` are sealed in a draft that has been started."""
    path, draft, began = run / FOLDER / f"step_{step:08d}", _draft(run, step), time.time()
    try:
        if not shards:
            start_draft(run, step)
        with (draft / _STATE).open("wb") as file:
            save(writer := StateWriter(file, on_progress))
            if writer.error:
                raise writer.error
            _sync(file)
        manifest = Manifest(step, began, config, writer.size, writer.crc32, shards or {})
        with (draft / _MANIFEST).open("wb") as file:
            file.write(to_json({"checkpoint_version": 2 if shards else 1, **asdict(manifest)}, indent=2).encode())
            _sync(file)
        _sync_folder(draft)
        if path.exists():  # a damaged one, which a restart has passed over
            _remove(path)
        draft.rename(path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Checkpoint(path, manifest)


def prune(newest: Checkpoint, keep: int | None) -> None:
    """Removes all but `keep` of those up to `newest`, and what a killed writer left."""
    for leftover in newest.path.parent.glob(".step_*"):
        shutil.rmtree(leftover, ignore_errors=True)
    older = [path for path in _list(newest.path.parent) if _step_of(path) <= newest.manifest.step]
    for path in older[keep:] if keep else ():
        _remove(path)


def newest_intact(run: Path) -> tuple[Checkpoint | None, list[str]]:
    """Of a run folder or its checkpoints/; and what is wrong with each newer one."""
    flaws: list[str] = []
    for path in _list(run / FOLDER) or _list(run):
        try:
            return _open(path), flaws
        except Damaged as error:
            flaws.append(str(error))
    return None, flaws


def named_checkpoint(text: str) -> tuple[Checkpoint, list[str]]:
    """What `resume_from` stands for, as `newest_intact` gives it. Raises InvalidInput."""
    path, key = Path(text).expanduser(), f"resume_from={text}"
    if path.name in (_MANIFEST, _STATE):
        path = path.parent
    if not text or not path.is_dir():
        raise InvalidInput(f"{key} is not a folder on rank 0's host. Give a run's folder, or a checkpoint's.")
    if (path / _MANIFEST).exists() or (path / _STATE).exists():
        try:
            return _open(path), []
        except Damaged as error:
            raise InvalidInput(f"{error} Give the run's folder, for its newest checkpoint that is whole.") from None
    found, flaws = newest_intact(path)
    if found is not None:
        return found, flaws
    if flaws:
        raise InvalidInput(f"{key} has no whole checkpoint. {' '.join(flaws)} Copy them again, or train anew.")
    if below := sorted(path.glob(f"*/{FOLDER}")):
        raise InvalidInput(f"{key} holds runs, but is none. Give one of them, such as {below[-1].parent}.")
    raise InvalidInput(
        f"{key} has no checkpoint: its job had no checkpoint_every, or ended before the first. Remove resume_from."
    )


def _open(path: Path) -> Checkpoint:
    data = read_json(path / _MANIFEST) or {}
    version = data.get("checkpoint_version")
    if isinstance(version, int) and version > CHECKPOINT_VERSION:
        raise InvalidInput(
            f"{path} has checkpoint version {version}, and this ddp_lab reads {CHECKPOINT_VERSION}. Upgrade ddp_lab."
        )
    kinds = {"step": int, "time": float, "config": dict, "state_bytes": int, "state_crc32": int}
    kinds |= {"shards": dict} if version == 2 else {}
    if version not in (1, 2) or not all(isinstance(data.get(name), kind) for name, kind in kinds.items()):
        raise Damaged(f"{path} is damaged: its {_MANIFEST} is missing or unreadable.")
    manifest = Manifest(**{name: data[name] for name in kinds})
    files = {f"{_SHARDS}/{Path(name).name}": sums for name, sums in manifest.shards.items()}
    for name, written in ({_STATE: [manifest.state_bytes, manifest.state_crc32]} | files).items():
        try:
            with (path / name).open("rb") as file:
                found = _sum(file)
        except OSError as error:
            raise Damaged(f"{path} is damaged: its {name} cannot be read ({error.strerror}).") from None
        match written:
            case [int(size), _] if size != found[0]:
                raise Damaged(f"{path} is damaged: its {name} has {found[0]:,} bytes, not {size:,}.")
            case _ if written != found:
                raise Damaged(f"{path} is damaged: its {name} has another checksum than when it was written.")
    return Checkpoint(path, manifest)


def _sum(file: IO[bytes], on_progress: Callable[[], None] = lambda: None) -> list[int]:
    size = crc32 = 0
    while piece := file.read(_PIECE_BYTES):
        size, crc32 = size + len(piece), zlib.crc32(piece, crc32)
        on_progress()
    return [size, crc32]


def _draft(run: Path, step: int) -> Path:
    return run / FOLDER / f".step_{step:08d}.partial"


def _list(folder: Path) -> list[Path]:
    """The newest first."""
    paths = (path for path in folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name))
    return sorted(paths, key=_step_of, reverse=True)


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def _remove(path: Path) -> None:
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed), ignore_errors=True)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
