"""launcher=torchrun: the real torchrun, with a fresh interpreter for each rank."""

import os
import signal
import subprocess
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.launchers.base import Launch, Launcher, Ranks, boot_arguments, interpreter
from ddp_lab.schema import setting


@dataclass(frozen=True)
class Torchrun(Launcher):
    args: list[str] = setting([], "More arguments for torchrun.")

    def start(self, launch: Launch) -> Ranks:
        command = [
            interpreter(launch.job),
            *("-m", "torch.distributed.run"),
            *("--nnodes=1", f"--nproc-per-node={launch.job.world_size}", "--max-restarts=0"),
            "--monitor-interval=0.5",  # lets the other ranks leave their evidence before torchrun ends them
            # Port 0 takes a free one. The address spares a look-up of this host's name.
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *self.args,
            *boot_arguments("ddp_lab.rank", launch.folder.path),
        ]
        # A script's output passes through torchrun's.
        log = None if launch.program else launch.folder.launcher_log
        return ProgramRanks("torchrun", command, launch.environment(), log)


class ProgramRanks(Ranks):
    """Ranks that another program starts, and ends when it is told to."""

    def __init__(self, name: str, command: list[str], environment: dict[str, str], log: Path | None) -> None:
        self._name, self._log = name, log
        with log.open("ab") if log else nullcontext() as output:
            # In a session of its own, so that Ctrl-C reaches only the supervisor.
            self._process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def wait(self, timeout_s: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self._process.returncode is not None

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def error(self) -> str | None:
        if not self._process.returncode:
            return None
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:] if self._log else []
        return "\n".join([f"{self._name} exited with status {self._process.returncode}.", *last_lines])
