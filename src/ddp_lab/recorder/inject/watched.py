"""What is known of a watched process: whether it is a rank, and how it ends."""

from __future__ import annotations

import functools
import opcode
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from ddp_lab.recorder.inject import Watch

if TYPE_CHECKING:
    from ddp_lab.core.runs.folder import RankFiles
    from ddp_lab.core.runs.records import World
    from ddp_lab.recorder.core import Recorder

_LINGER_S = 10.0


class Watched:
    """This process. It has a recorder if it was launched as a rank, or once it joins a group as one."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.recorder: Recorder | None = None
        self.before_end: Callable[[], None] = lambda: None
        self.has_joined = False  # it, or a process that it was forked from
        self.status: int | None = None  # that it was last seen to be about to exit with
        self.main_frame: FrameType | None = None
        self._started_at = time.time()
        self._for_life = ExitStack()
        self._own: tuple[int, RankFiles] | None = None  # the pid that has a sidecar, and its files

    @property
    def is_launched(self) -> bool:
        return self.watch.pid == os.getpid()

    def become_rank(self, rank: int, world: World | None = None) -> Recorder:
        """Under a command, `world` tells this job from the command's other ones."""
        from ddp_lab.core.runs.attempts import claim_rank
        from ddp_lab.core.runs.folder import RunFolder
        from ddp_lab.core.runs.records import Exiting
        from ddp_lab.recorder.core import Recorder

        folder, is_spawned = RunFolder(Path(self.watch.folder)), self.watch.pid not in (None, os.getpid())
        if self.watch.pid is None and world is not None:
            folder = claim_rank(folder, world, rank, self._started_at)
            _start_sidecar(folder.path, rank)
        folder = self._for_life.enter_context(folder.pinned())
        self.files = folder.rank(rank)
        self._own = None if is_spawned else (os.getpid(), self.files)
        if self._own:
            self.files.reserve(Exiting)
        self.recorder = Recorder(folder.path, rank, launched=not is_spawned)
        return self.recorder

    def forked(self) -> None:
        self.recorder, self.main_frame, self._started_at = None, None, time.time()

    def crashed(self, error: BaseException | None, *, fatal: bool = True) -> None:
        if not isinstance(error, Exception | KeyboardInterrupt):
            return
        if fatal and self.recorder is None and self.watch.pid is None and not self.has_joined:
            self._become_the_rank_that_never_came()
        if self.recorder is not None:
            self.recorder.safely(functools.partial(self.recorder.crashed, fatal=fatal), error)

    def ended(self) -> None:
        if recorder := self.recorder:
            recorder.left()
            recorder.safely(self.before_end)
            recorder.close()
            time.sleep(0.02)  # a gloo thread that still wants the GIL when Python exits aborts the process
            self.recorder = None
        self.exiting(self._final_status())

    def _final_status(self) -> int | None:
        """A script may catch its own sys.exit, and `raise SystemExit(n)` cannot be seen at all."""
        frame, self.main_frame = self.main_frame, None
        if frame is None:
            return self.status or 0
        has_returned = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return 0 if has_returned else self.status

    def exiting(self, status: int | None) -> None:
        """Say how this process ends, since its sidecar may not be able to see that."""
        own, self._own = self._own, None
        if own is None or own[0] != os.getpid():
            return
        from ddp_lab.core import processes
        from ddp_lab.core.runs.records import Exiting

        own[1].write(Exiting(time.time(), status))
        if status is not None and (sidecar := self.watch.awaited_sidecar):
            # A scheduler kills all that is left once the ranks have gone, and with it the supervisor beside them.
            with suppress(BaseException):
                sys.stdout.flush()
            with suppress(BaseException):
                deadline = time.monotonic() + _LINGER_S
                while processes.is_alive(sidecar) and time.monotonic() < deadline:
                    time.sleep(0.02)

    def _become_the_rank_that_never_came(self) -> None:
        """A process that torchrun started has failed before init_process_group, where the others wait for it."""
        with suppress(Exception):
            from ddp_lab.recorder.inject.world import world_of_torchrun

            if found := world_of_torchrun():
                self.become_rank(*found)


def _start_sidecar(folder: Path, rank: int) -> None:
    """Through a shell that ends at once, so that the script has no child that it does not know of."""
    import subprocess

    boot = Path(__file__).parents[2] / "core" / "boot.py"
    command = [sys.executable, "-I", "-S", boot, "ddp_lab.launch.agent.sidecar", folder, rank, os.getpid()]
    quiet = subprocess.DEVNULL
    with suppress(OSError):
        words = ["/bin/sh", "-c", '"$@" &', "sh", *map(str, command)]
        subprocess.run(words, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
