"""What the runner does for the lab's own ranks, done from inside a user's calls to torch."""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddp_lab import machine, torch_private
from ddp_lab.backends.base import Place
from ddp_lab.backends.builtin import pose_as_a_host
from ddp_lab.backends.loopback import meet_on_loopback
from ddp_lab.comm_hooks import make_comm_hook
from ddp_lab.errors import Unsupported
from ddp_lab.frames import calling_line
from ddp_lab.job import Job
from ddp_lab.probe.hooks import BucketProbe
from ddp_lab.recorder import taps
from ddp_lab.recorder.observer import Observer
from ddp_lab.runs.events import GroupMade, NewGroup, StepEnd
from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.records import Report
from ddp_lab.watch.process import Watched
from ddp_lab.watch.stopper import Stopper


def attach(watched: Watched) -> None:
    script = _Script(watched)
    _replace("init_process_group", script.init_process_group)
    _replace("destroy_process_group", script.destroy_process_group)
    _replace("new_group", script.new_group)
    if script.job.ddp_arguments or script.job.comm_hook is not None:
        DistributedDataParallel.__init__ = _around(DistributedDataParallel.__init__, script.wrap_in_ddp)  # type: ignore[method-assign]
    taps.attach(None)
    if watched.recorder is not None:
        script.observe(Place.from_environ(os.environ))


def _around(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """`handler(call, arguments)` may change the arguments, which it gets by name, and must return `call()`."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # the script's mistake, for torch to report
            return original(*args, **kwargs)
        return handler(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    return wrapper


def _replace(name: str, handler: Callable[..., Any]) -> None:
    original = getattr(distributed_c10d, name)
    wrapper = _around(original, handler)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
            setattr(module, name, wrapper)


class _Script:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._folder = watched, RunFolder(watched.folder)
        self.job = Job.from_dict(self._folder.read_job())
        self._observer: Observer | None = None
        self._probe: BucketProbe | None = None
        self._backend: str | None = None

    def observe(self, place: Place) -> None:
        assert self._watched.recorder is not None
        self._place, self._files = place, self._folder.rank(place.rank)
        self._add_step: Callable[[str], None] | None = None
        if self.job.workload.arguments.get("stop_after_steps"):
            self._probe = BucketProbe(self._files) if self.job.probe_buckets else None
            self._observer = Stopper(self._watched.recorder, self._write_step, self.job, self._probe)
        else:
            self._observer = Observer(self._watched.recorder, self._write_step)
        self._watched.before_end = self._observer.drain
        taps.attach(self._observer)

    def init_process_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        place, method = _place_in(arguments), arguments.get("init_method") or "env://"
        if place is None or arguments.get("backend") == "fake" or dist.is_initialized():
            return call()
        recorder = self._watched.recorder
        if recorder is None:
            recorder = self._watched.become_rank(place.rank, launched=False)
            self.observe(place)
        if self.job.timeout_s is not None:
            arguments["timeout"] = timedelta(seconds=self.job.timeout_s)
        if "nccl" in str(arguments.get("backend") or "nccl") and dist.is_nccl_available():
            # A scheduler, or the user's own wrapper, may show each rank only the GPU that is its own.
            may_be_bound = self.job.launcher.name in ("slurm", "external", "mpirun") and not _has_one_gpu()
            gpus = torch.cuda.device_count()
            if place.local_world_size > gpus > (1 if may_be_bound else 0):
                pose_as_a_host(place)

        from_environment = method.startswith("env://") and arguments.get("store") is None
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}" if from_environment else method
        recorder.joining(place.world_size, address.partition("?")[0])
        if from_environment:
            with suppress(OSError):  # torch will meet the same obstacle, and say so in its own words
                meet_on_loopback(place.rank, arguments.get("timeout") or timedelta(minutes=30))
        result = call()
        recorder.joined()
        self._backend = dist.get_backend()
        recorder.safely(self._describe)
        return result

    def destroy_process_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        recorder, observer = self._watched.recorder, self._observer
        if recorder and observer and arguments.get("group") in (None, dist.group.WORLD):
            self._watched.crashed(sys.exc_info()[1], fatal=False)  # from a `finally`
            recorder.left()
            recorder.safely(observer.drain)
            recorder.safely(observer.collectives.forget)
            # gloo's threads need the GIL to let go of tensors that Python has seen, which now is all of
            # them. A DDP wrapper that is freed later would join those threads while holding it.
            time.sleep(0.02)
        return call()

    def new_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        recorder = self._watched.recorder
        if recorder is None or arguments.get("use_local_synchronization"):
            return call()
        recorder.journal.fact(NewGroup(time.time(), calling_line()))
        group = call()
        recorder.journal.fact(GroupMade(time.time()))
        return group

    def wrap_in_ddp(self, call: Callable[[], Any], arguments: dict[str, Any]) -> None:
        model, own_cap_mb = arguments["self"], arguments.get("bucket_cap_mb")
        own_caps_mb = arguments.get("bucket_cap_mb_list") or ([] if own_cap_mb is None else [own_cap_mb])
        arguments.update(self.job.ddp_arguments)
        if "bucket_cap_mb" in self.job.ddp_arguments:
            arguments.pop("bucket_cap_mb_list", None)  # it would win
        call()
        if self._probe is not None:
            self._probe.train_begin(model, own_caps_mb)
        if self.job.comm_hook is None:
            return
        try:
            hook = make_comm_hook(self.job.comm_hook, model.process_group)
        except Unsupported as error:
            self._files.write(Report.of_refusal(error))
            raise SystemExit(2) from None
        if hook is not None:
            model.register_comm_hook(None, hook)
        torch_private.keep_own_comm_hook(model)

    def _write_step(self, step: StepEnd, samples: int, skipped: bool) -> None:
        if self._add_step is None:
            self._describe()  # now with the script's device and threads
            self._add_step = self._files.open_steps()
        warmup = "true" if step.step < self.job.warmup_steps else "false"
        extras = (f', "samples": {samples}' if samples else "") + (', "skipped": true' if skipped else "")
        self._add_step(
            f'{{"step": {step.step}, "warmup": {warmup}, "step_time_ms": {step.time_ms:.4f}, '
            f'"input_ms": {step.input_ms:.4f}, "memory_resident_mib": {step.memory_mib:.1f}{extras}}}'
        )

    def _describe(self) -> None:
        device = (self._observer and self._observer.device.gpu) or torch.device("cpu")
        env = machine.describe(self._place, device, launcher=self.job.launcher.name, backend=self._backend)
        self._files.write_json("env", env)


def _has_one_gpu() -> bool:
    with suppress(OSError):
        return len(os.listdir("/proc/driver/nvidia/gpus")) == 1
    return False


def _place_in(arguments: dict[str, Any]) -> Place | None:
    """Where init_process_group will find the rank and the world size: its arguments, its URL, or the variables."""
    query = parse_qs(urlparse(arguments.get("init_method") or "").query)

    def find(name: str) -> int:
        given = arguments.get(name, -1)
        return int(given if given not in (None, -1) else query.get(name, [os.environ.get(name.upper(), "")])[0])

    try:
        rank, world_size = find("rank"), find("world_size")
    except (TypeError, ValueError):
        return None
    return Place(rank, world_size, rank, world_size)
