"""launcher=command: runs the user's own command once, as it is. The ranks below it make themselves known."""

import errno
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from ddp_lab.core import processes
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.runs.files import write_json
from ddp_lab.core.source_hashes import COMMAND_FILE, describe_command
from ddp_lab.launch.launchers.base import Launch, Launcher, Ranks, with_job_variables
from ddp_lab.recorder.inject import ALIASES, RUN_VARIABLE, Watch

_LAUNCHERS_WITH_ALIAS = dict(zip((("mpirun", "mpiexec", "orterun"), ("deepspeed", "ds")), ALIASES, strict=True))
_WITNESS_S = 0.25


class Command(Launcher):
    spans_hosts = True

    def check(self, job: Job) -> None:
        if not job.workload.arguments.get("command"):
            raise InvalidInput("launcher=command runs a command of yours. Use: ddp-lab watch -- COMMAND [ARGS]")

    def start(self, launch: Launch) -> "CommandRanks":
        words, environment = launch.program or (), environment_of(launch)
        write_json(launch.folder.path / COMMAND_FILE, describe_command(words, environment.get("PATH")))
        return CommandRanks(words, environment)


def environment_of(launch: Launch) -> dict[str, str]:
    own = with_job_variables({**os.environ, **launch.secrets}, launch.job, 1, None, is_program=True)
    environment = Watch(str(launch.folder.path)).environment(own)
    programs = [os.path.basename(word).partition(".")[0] for word in launch.program or ()]
    aliases = [alias for names, alias in _LAUNCHERS_WITH_ALIAS.items() if set(names) & set(programs)]
    return environment | dict.fromkeys(aliases, environment[RUN_VARIABLE])


def become_command(launch: Launch) -> NoReturn:
    """For a node whose ranks another node's supervisor watches."""
    assert launch.program is not None
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(launch.program[0], launch.program, environment_of(launch))


class CommandRanks(Ranks):
    """The command keeps this process's group, terminal and open files, so Ctrl-C and Ctrl-Z reach it by themselves."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name, self._witness = command[0], _start_witness()
        try:
            self._process = _start(command, environment)
        except OSError as error:
            self.close()
            raise InvalidInput(f"{command[0]} cannot be run: {error.strerror}.") from None

    @property
    def status(self) -> int | None:
        """As a shell would give it."""
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def wait(self, timeout_s: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self.status is not None

    def send_signal(self, number: int) -> None:
        """Unless the command has had it too: a terminal signals the whole group, and a scheduler every process."""
        with suppress(subprocess.TimeoutExpired):
            self._witness.wait(_WITNESS_S)
        was_for_all = self._witness.returncode == -number
        with suppress(OSError):
            if self._witness.returncode is not None:
                self.close()
                self._witness = _start_witness()
            if was_for_all and os.getpgid(self._process.pid) == os.getpgrp():
                return
        if self.status is None:
            processes.send(self._process.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill_launchers(self, ranks: Sequence[int]) -> None:
        if self.status is None:
            processes.kill_launchers(self._process.pid, ranks)

    def close(self) -> None:
        """The command is not the lab's to kill."""
        with self._witness:
            self._witness.kill()

    def error(self) -> str | None:
        return f"{self._name} exited with status {self.status}." if self.status else None


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script without a #! line, which the user's shell would run itself.
    return subprocess.Popen(["/bin/sh", "-c", '"$@"', "sh", *command], env=environment, close_fds=False)


def _start_witness() -> "subprocess.Popen[bytes]":
    """A process beside the command that any signal kills, and that ends with this one."""
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        ["/bin/sh", "-c", "ulimit -c 0; exec cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
    )
