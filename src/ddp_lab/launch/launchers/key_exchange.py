"""The two ways by which rank 0 passes the job's key on: a note that only its owner can read, and torch's store."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

from ddp_lab.launch.launchers.base import boot_arguments


@dataclass(frozen=True)
class Note:
    key: str  # empty where the note was not private, or the ranks know the key already
    addresses: list[str]  # of rank 0's host


class Notes:
    """A name ends at random, so that nobody can take it first, and jobs with one prefix leave each other alone."""

    def __init__(self, prefix: str, folders: Sequence[Path]) -> None:
        self._prefix, self.folders = prefix, list(dict.fromkeys(folders))
        self._written: list[Path] = []

    def write(self, note: Note) -> None:
        for folder in self.folders:
            with suppress(OSError):
                descriptor, name = tempfile.mkstemp(prefix=self._prefix, dir=folder)
                self._written.append(Path(name))
                with open(descriptor, "w") as file:
                    # Some file systems ignore a file's mode, or give all files to one user.
                    json.dump(asdict(note if _is_private(descriptor) else replace(note, key="")), file)

    def read(self) -> list[Note]:
        notes = []
        # Listing a folder also makes NFS forget that a note was missing.
        for path in (path for folder in self.folders for path in _listed(folder, self._prefix)):
            with suppress(OSError, ValueError, TypeError), open(path, opener=_open_without_waiting) as file:
                note = Note(**json.loads(file.read(2**16)))
                # A key from somebody else would lead to a server of theirs, which tells a rank what to run.
                note = Note(note.key if _is_private(file.fileno()) else "", list(map(str, note.addresses)))
                notes += [] if note in notes else [note]
        return notes

    def remove(self) -> None:
        for path in self._written:
            with suppress(OSError):
                path.unlink()


def _listed(folder: Path, prefix: str) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if name.startswith(prefix)]
    return []


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


class StoreClient:
    """One entry of the job's TCPStore. A process of its own talks to that, since torch must not load before a fork."""

    def __init__(self, address: str, port: str, entry: str) -> None:
        self._command = [sys.executable, *boot_arguments(__name__, address, port, entry)]
        self._process: subprocess.Popen[bytes] | None = None
        self._heard = b""

    def offer(self, key: str) -> None:
        """Returns at once. The key is set as soon as the store is up."""
        self._start(key)

    def latest(self) -> str | None:
        """Returns at once. torchrun's store outlives an attempt, so the first key may be an old one."""
        process = self._process or self._start("")
        assert process.stdout is not None
        self._heard += process.stdout.read() or b""
        return next(reversed(self._heard.decode().split()), None)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()

    def _start(self, key: str) -> "subprocess.Popen[bytes]":
        self._process = process = subprocess.Popen(
            self._command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert process.stdin is not None and process.stdout is not None
        os.set_blocking(process.stdout.fileno(), False)
        process.stdin.write(f"{key}\n".encode())  # all users can read a command line
        return process


def main(address: str, port: str, entry: str) -> None:
    """Sets the entry to the first line of the input. If that is empty, prints each value that the entry takes."""
    key = sys.stdin.readline().strip()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    from torch.distributed import TCPStore

    while True:
        with suppress(RuntimeError):  # without torchrun, the store is up only once rank 0 waits for the others
            store = TCPStore(address, int(port), timeout=timedelta(seconds=2), wait_for_workers=False)
            if key:
                store.set(entry, key)
                store.get(entry)  # `set` waits for no answer
                os._exit(0)
            last = None
            while True:
                if store.check([entry]) and (value := store.get(entry).decode()) != last:
                    print(last := value, flush=True)
                time.sleep(0.2)
        time.sleep(0.2)


def _end_with_the_parent() -> None:
    sys.stdin.read()
    os._exit(0)
