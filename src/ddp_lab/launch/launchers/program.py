"""Ranks that another program starts, such as torchrun or mpirun."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from ddp_lab.core import processes
from ddp_lab.core.runs.journal import list_journals
from ddp_lab.launch.launchers.base import Launch, Ranks
from ddp_lab.launch.signals import INTERRUPTS

_LAST_LINES = 8


class ProgramRanks(Ranks):
    """`script` is the program's input. Its output goes to `log`, or for a user's script where the lab's goes."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        launch: Launch,
        log: Path | None = None,
        script: str = "",
    ) -> None:
        log = None if launch.program else log or launch.folder.launcher_log
        self._name, self._log, self._folder = name, log, launch.folder
        with log.open("ab") if log else nullcontext() as output:
            # In a session of its own, so that Ctrl-C reaches only the supervisor.
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE if script else subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if self._process.stdin:
            with suppress(BrokenPipeError), self._process.stdin:
                self._process.stdin.write(os.fsencode(script))

    def wait(self, timeout_s: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self._process.returncode is not None

    def terminate(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGTERM)

    def send_signal(self, number: int) -> None:
        """torchrun passes an interrupt on, but any other signal would end torchrun alone."""
        if number not in INTERRUPTS:
            for pid in processes.below(
                self._process.pid, among=[files.pid for files in list_journals(self._folder.path)]
            ):
                processes.send(pid, number)
        if number in (*INTERRUPTS, signal.SIGKILL) and self._process.returncode is None:
            processes.send(-self._process.pid, number)

    def close(self) -> None:
        if self._log is not None:
            self.kill()

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def error(self) -> str | None:
        if not self._process.returncode:
            return None
        return "\n".join([f"{self._name} exited with status {self._process.returncode}.", *last_lines(self._log)])


def last_lines(log: Path | None) -> list[str]:
    with suppress(OSError):
        lines = log.read_text(errors="replace").splitlines() if log else []
        return [line for line in lines if line.strip(" -=")][-_LAST_LINES:]
    return []
