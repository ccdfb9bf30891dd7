"""Carries the output of one of the lab's own ranks to its log."""

import os
import select
from contextlib import suppress
from pathlib import Path

from ddp_lab.core.secrets import Secrets

_LONGEST_LINE = 2**20


class Stream:
    """Logs whole lines, so that a secret is never split between two writes. A full disk loses lines only."""

    def __init__(self, log: Path) -> None:
        self._log, self._pending = log, b""
        self._scrub = Secrets(os.environ).scrub
        self.ours, self.theirs = os.pipe()
        self._append(b"")

    def fileno(self) -> int:
        return self.ours

    def pump(self) -> bool:
        """Log what has arrived. Returns False at the end of the stream."""
        data = os.read(self.ours, 2**16)
        self._pending += data
        end = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
        self.flush(end if len(self._pending) < _LONGEST_LINE else None)
        return bool(data)

    def finish(self) -> None:
        while select.select([self], [], [], 0)[0] and self.pump():
            pass
        self.flush()

    def flush(self, end: int | None = None) -> None:
        if data := self._pending[:end]:
            self._pending = self._pending[len(data) :]
            self._append(self._scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape"))

    def _append(self, data: bytes) -> None:
        with suppress(OSError), self._log.open("ab") as file:
            file.write(data)
