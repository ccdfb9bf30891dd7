"""Carries a rank's output to its log, and a script's also to where it would have gone."""

import fcntl
import os
import select
import termios
import tty
from contextlib import suppress
from pathlib import Path

from ddp_lab.secrets import Secrets

_LONGEST_LINE = 2**20


class Stream:
    """Logs whole lines, so that a secret is never split between two writes. A full disk loses lines only."""

    def __init__(self, log: Path, echo: int | None) -> None:
        self._log, self._echo, self._pending = log, echo, b""
        self._scrub = Secrets(os.environ).scrub
        if echo is not None and os.isatty(echo):  # so that progress bars and colours behave as without the lab
            self.ours, self.theirs = os.openpty()
            tty.setraw(self.theirs)
            fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, fcntl.ioctl(echo, termios.TIOCGWINSZ, bytes(8)))
        else:
            self.ours, self.theirs = os.pipe()
        self._append(b"")

    def fileno(self) -> int:
        return self.ours

    def pump(self) -> bool:
        """Pass on what has arrived. Returns False at the end of the stream."""
        try:
            data = os.read(self.ours, 2**16)
        except OSError:  # how a terminal says that it is closed
            return False
        unsent = data
        with suppress(OSError):
            while unsent and self._echo is not None:
                unsent = unsent[os.write(self._echo, unsent) :]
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
