"""Ends a watched script after the job's `steps`."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from ddp_lab.core.job import Job
from ddp_lab.core.runs.events import StepEnd
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Exiting
from ddp_lab.recorder.figures import StepFigures
from ddp_lab.recorder.inject import spawning
from ddp_lab.recorder.inject.watched import Watched
from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.probe.buckets import BucketProbe

_PATIENCE_S = 60.0  # for the other ranks, and for what started them to be gone


class Stopper(Observer):
    """Exits from inside the last update. No `finally` block or exit handler runs, since one may save a checkpoint."""

    def __init__(
        self, watched: Watched, on_step: Callable[[StepEnd, StepFigures], None], job: Job, probe: BucketProbe | None
    ) -> None:
        assert watched.recorder is not None
        super().__init__(watched.recorder, on_step)
        self._watched, self._job, self._probe = watched, job, probe

    def end_step(self, skipped: bool = False) -> None:
        index, job = self.recorder.step, self._job
        super().end_step(skipped)
        if self._probe is not None:
            self._probe.step_ended(index, index >= job.warmup_steps)
        if index + 1 >= job.total_steps and not job.workload.arguments.get("verify_as"):  # verify counts by itself
            self.exit()

    def exit(self) -> NoReturn:
        status = 1
        try:
            self._finish()
            self._leave()
            status = 0
        except Exception as error:
            self.recorder.crashed(error)
            traceback.print_exc()
        finally:
            os._exit(status)

    def _finish(self) -> None:
        on_gpu = self.device.gpu is not None
        if on_gpu and torch.cuda.get_sync_debug_mode():  # the script has forbidden waiting for the device
            torch.cuda.set_sync_debug_mode("default")
        if self._probe is not None:
            self._probe.finish()
        if on_gpu and (world := dist.group.WORLD) is not None:
            # A rank that leaves without this hangs NCCL peers that are still in the last collective.
            with torch.cuda.device(self.device.gpu):
                dist.barrier()
                torch.cuda.synchronize()
            if "nccl" in dist.get_backend_config():
                await_all(world.get_group_store(), world.rank(), world.size())
        self.drain()
        self.recorder.left()
        self.recorder.close()

    def _leave(self) -> None:
        """What has started this rank must be gone first, or it would go on as if the training were complete."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(ValueError):  # on another thread
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN)
        for child in multiprocessing.active_children():
            if child.daemon:  # such as a DataLoader's worker
                child.terminate()
        watched, size = self._watched, dist.get_world_size() if dist.is_initialized() else 1
        if watched.is_launched:
            return
        folder = RunFolder(watched.files.folder)
        watched.files.write(Exiting(time.time(), 0, is_early=True))
        if watched.watch.pid is None:  # the supervisor ends the command
            _wait_until(lambda: folder.read_ending() is not None, folder)
        else:
            _wait_until(lambda: folder.has_ended_early(size) or spawning.has_left(watched.watch), folder)
            spawning.dismiss(watched.watch)


def await_all(store: dist.Store, rank: int, world_size: int) -> None:
    """Over a network, NCCL's kernel can end before its thread has sent the data. An exit then aborts the peer."""
    done, leaving = ([f"ddp_lab/{stage}/{each}" for each in range(world_size)] for stage in ("done", "leaving"))
    with suppress(RuntimeError):  # a rank has died meanwhile, which the diagnosis will say
        store.set(done[rank], "")
        store.wait(done, timedelta(seconds=_PATIENCE_S))
        store.set(leaving[rank], "")
        if rank == 0:  # it may host the store
            store.wait(leaving, timedelta(seconds=_PATIENCE_S))


def _wait_until(condition: Callable[[], bool], folder: RunFolder) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
        folder.refresh()
