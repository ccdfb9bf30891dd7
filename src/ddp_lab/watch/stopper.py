"""Ends a watched script after the job's `steps`."""

import atexit
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist

from ddp_lab.hooks import Step
from ddp_lab.job import Job
from ddp_lab.probe.hooks import BucketProbe
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.observer import Observer
from ddp_lab.runs.events import StepEnd


class Stopper(Observer):
    """Raises SystemExit(0) from the last update, so the script's `finally` blocks and exit handlers still run."""

    def __init__(
        self, recorder: Recorder, on_step: Callable[[StepEnd, int, bool], None], job: Job, probe: BucketProbe | None
    ) -> None:
        super().__init__(recorder, on_step)
        self._job, self._probe = job, probe

    def end_step(self, skipped: bool = False) -> None:
        index, job = self.recorder.step, self._job
        if index >= job.total_steps:  # the script caught the exit, and trains on
            raise SystemExit(0)
        super().end_step(skipped)
        if self._probe is not None:
            self._probe.step_end(Step(index, index - job.warmup_steps if index >= job.warmup_steps else None), {})
        if index + 1 == job.total_steps:
            try:
                self._finish()
            except Exception as error:  # else the recorder would swallow it, and the script train on
                self.recorder.crashed(error)
                traceback.print_exc()
                raise SystemExit(1) from None
            raise SystemExit(0)

    def _finish(self) -> None:
        on_gpu = self.device.gpu is not None
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")  # the script may have forbidden waiting for the device
        if self._probe is not None:
            self._probe.train_end()
        if on_gpu and dist.is_initialized():
            # A rank that leaves without this hangs NCCL peers that are still in the last collective.
            with torch.cuda.device(self.device.gpu):
                dist.barrier()
                torch.cuda.synchronize()
            atexit.register(_leave_group)
        self.drain()


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
