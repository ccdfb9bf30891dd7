"""Files that stay readable whenever their writer is killed."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_BLOCK_BYTES = 2**20


def to_json(data: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_plain(data), indent=indent, allow_nan=False, default=str)


def reserve(path: Path, size: int) -> None:
    """Take the space now, so that this process can still write `path` when the disk has filled up."""
    with suppress(OSError):
        _draft(path).write_bytes(bytes(size))


def write_atomically(path: Path, text: str) -> None:
    draft = _draft(path)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # into what was reserved
            file.write(text.encode(errors="backslashreplace"))
            file.truncate()
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, to_json(data, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's object, or None if it is missing or torn."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return data if isinstance(data, dict) else None


def append_line(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def parse_lines(data: bytes) -> list[Any]:
    """The values of JSON lines, without the lines that are torn."""
    lines = data.splitlines()
    try:
        return json.loads(b"[" + b",".join(lines) + b"]")  # several times faster than line by line
    except ValueError:
        pass
    values = []
    for line in lines:
        try:
            values.append(json.loads(line))
        except ValueError:
            continue
    return values


def read_blocks(path: Path, last_bytes: int | None = None) -> Iterator[bytes]:
    """The whole lines of a file or of its end, about a MiB at a time. A file that cannot be read has none."""
    with suppress(OSError), path.open("rb") as file:
        if last_bytes is not None and (start := os.fstat(file.fileno()).st_size - last_bytes) > 0:
            file.seek(start - 1)
            file.readline()
        while block := file.read(_BLOCK_BYTES) + file.readline():
            yield block[: block.rfind(b"\n") + 1]


class Tail:
    """Reads the whole lines that were added to a file since the last call."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Any]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return parse_lines(data)


def _plain(data: Any) -> Any:
    if isinstance(data, float):
        return data if math.isfinite(data) else None
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return _plain(dataclasses.asdict(data))
    return _plain(data.tolist()) if hasattr(data, "tolist") else data  # a tensor or a NumPy number
