"""Faults that end or halt a rank's process."""

import os
import resource
import signal
import time

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.step import Step
from ddp_lab.training.faults.base import Fault


class Raise(Fault):
    needs_peers = False

    def step_begin(self, step: Step) -> None:
        if self.strikes(step):
            raise RuntimeError("injected by fault=exception")


class Kill(Fault):
    needs_peers = False

    def step_begin(self, step: Step) -> None:
        if self.strikes(step):
            os.kill(os.getpid(), signal.SIGKILL)


class ExitEarly(Fault):
    def step_begin(self, step: Step) -> None:
        if self.strikes(step):
            os._exit(0)


class Stall(Fault):
    needs_peers = False

    def check(self, job: Job) -> None:
        super().check(job)
        if job.hang_timeout_s is None:
            raise InvalidInput(f"With hang_timeout_s=null, fault={job.fault.name} would not end. Set a number.")

    def step_begin(self, step: Step) -> None:
        while self.strikes(step):
            time.sleep(3600)


class Freeze(Stall):
    def step_begin(self, step: Step) -> None:
        if self.strikes(step):
            os.kill(os.getpid(), signal.SIGSTOP)


class OutOfMemory(Fault):
    """The allocator really fails, but against a limit on this process, so the host is never short."""

    needs_peers = False

    def step_begin(self, step: Step) -> None:
        import torch

        if not self.strikes(step):
            return
        device = self.ctx.device
        if device.type == "cuda":
            reserved, total = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(reserved / total, device)
            torch.empty(reserved + 2**28, dtype=torch.uint8, device=device)
            return
        with open("/proc/self/statm") as file:
            mapped = int(file.read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28, limits[1]))
        try:
            torch.empty(mapped + 2**30, dtype=torch.uint8)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
