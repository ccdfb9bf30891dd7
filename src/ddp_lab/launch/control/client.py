"""An agent's end of the connection: sends the supervisor the rank's files, and takes its orders."""

import os
import select
import signal
import threading
import time
from contextlib import suppress

from ddp_lab.core.runs.folder import RankFiles, RunFolder
from ddp_lab.core.runs.mirror import Changes
from ddp_lab.core.runs.records import Ending
from ddp_lab.launch.agent.parent import ParentControl
from ddp_lab.launch.agent.sidecar import SidecarControl
from ddp_lab.launch.control.connection import Connection

_SHARED_ROUND_S, _MIRRORED_ROUND_S = 1.0, 0.3
_SILENT_S = 5.0  # without an answer from the supervisor
_LINGER_S = 60.0  # the same, for a rank that has succeeded


class ControlClient:
    def __init__(
        self, connection: Connection, files: RankFiles, *, shares_folder: bool, hang_timeout_s: float | None
    ) -> None:
        self._connection, self._files = connection, files
        self._shares_folder, self._hang_timeout_s = shares_folder, hang_timeout_s
        self._changes, self._heard_at = Changes(files), time.monotonic()
        self._nudged, self._nudge = os.pipe()
        self._was_told_to_stop = self._was_signalled = self._has_exited = self._is_disconnected = False
        self._code = 0
        self._status: int | None = None
        self._signals: list[int] = []  # all that the supervisor has passed on
        self._dismissed = threading.Event()

    def start(self) -> None:
        # Sending blocks on a dead link, so it has a thread of its own.
        for work in (self._send, self._listen):
            threading.Thread(target=work, daemon=True).start()

    def finish(self, code: int) -> int:
        """Send the rest, and wait to be told the job's exit status. Without an answer, the rank's `code` decides.

        A launcher ends the job when one of its processes fails, and the other ranks may be at work and healthy.
        """
        self._code, self._has_exited = code, True
        os.write(self._nudge, b".")
        while not self._dismissed.wait(0.2) and not self._is_unanswered(_SILENT_S if code else _LINGER_S):
            pass
        return int(code != 0 or self._is_disconnected) if self._status is None else self._status

    def _is_unanswered(self, limit_s: float = _SILENT_S) -> bool:
        return time.monotonic() - self._heard_at > limit_s

    def _hangs_unseen(self) -> bool:
        """A job may be healthy though its supervisor is out of reach, so silence alone stops nothing."""
        if self._was_told_to_stop or not self._is_unanswered():
            return False
        folder = RunFolder(self._files.folder)
        if self._shares_folder:
            return (ending := folder.read_ending()) is not None and self._obeys(ending)
        heartbeat, limit_s = self._files.read_heartbeat(), self._hang_timeout_s
        if limit_s is None or heartbeat is None or heartbeat.patient or heartbeat.idle_s < limit_s:
            return False
        with suppress(OSError):
            folder.write_ending(Ending(time.time(), "hung"))
        return True

    def _obeys(self, ending: Ending) -> bool:
        return True

    def _stop(self) -> None:
        self._was_told_to_stop = True

    def _send(self) -> None:
        told_exit = False
        while True:
            has_exited = self._has_exited
            if self._was_signalled:
                self._connection.send("signalled")
            if self._shares_folder:
                self._changes.look()
            for piece in () if self._shares_folder else self._changes.pieces():
                self._connection.send("file", piece.data, name=piece.name, offset=piece.offset, is_last=piece.is_last)
                if len(piece.data) > 2**16:
                    self._connection.send("ping")  # a slow link is no silence
            self._connection.send("exited" if has_exited and not told_exit else "ping", code=self._code)
            told_exit = has_exited
            if select.select([self._nudged], [], [], _SHARED_ROUND_S if self._shares_folder else _MIRRORED_ROUND_S)[0]:
                os.read(self._nudged, 256)

    def _listen(self) -> None:
        try:
            while self._status is None:
                state = self._connection.receive()[0]
                self._heard_at, self._status = time.monotonic(), state["status"]
                self._signals = state["signals"]
                if state["stop"]:
                    self._stop()
        except EOFError:  # the supervisor is gone
            self._is_disconnected = True
        except OSError:
            return
        self._dismissed.set()


class ParentClient(ControlClient, ParentControl):
    """One of the lab's own ranks ends with its supervisor."""

    def is_disconnected(self) -> bool:
        if self._hangs_unseen() or self._status is not None:
            self._stop()
        return self._is_disconnected

    def signalled(self) -> None:
        if not self._was_told_to_stop:
            self._was_signalled = True
            os.write(self._nudge, b".")

    def _stop(self) -> None:
        if not self._was_told_to_stop:
            self._was_told_to_stop = True
            os.kill(os.getpid(), signal.SIGTERM)


class SidecarClient(ControlClient, SidecarControl):
    """A script outlives its supervisor."""

    _passed_on = 0

    def signals(self) -> list[int]:
        new = self._signals[self._passed_on :]
        self._passed_on += len(new)
        return new

    def must_stop(self) -> bool:
        return self._was_told_to_stop or (not self._is_disconnected and self._hangs_unseen())

    def _obeys(self, ending: Ending) -> bool:
        return ending.reason == "hung"
