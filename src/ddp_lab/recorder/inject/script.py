"""What the runner does for the lab's own ranks, done from inside a user's calls to torch."""

import functools
import inspect
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.frames import calling_line
from ddp_lab.core.job import Job
from ddp_lab.core.rank_info import RankInfo, find_rank_info
from ddp_lab.core.runs.events import GroupMade, NewGroup, StepEnd
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Report, World
from ddp_lab.distributed import machine, torch_private
from ddp_lab.distributed.backends.builtin import pose_as_a_host
from ddp_lab.distributed.backends.loopback import meet_on_loopback
from ddp_lab.distributed.comm_hooks import make_comm_hook
from ddp_lab.recorder import patches
from ddp_lab.recorder.figures import StepFigures
from ddp_lab.recorder.inject import Watch, spawning
from ddp_lab.recorder.inject.stopper import Stopper
from ddp_lab.recorder.inject.watched import Watched
from ddp_lab.recorder.inject.world import address_in, describe_world, find_world
from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.probe.buckets import BucketProbe
from ddp_lab.recorder.tracing import ScriptTrace
from ddp_lab.recorder.verify.updates import Updates


def attach(watched: Watched) -> None:
    script = _Script(watched)
    _replace("init_process_group", script.init_process_group)
    _replace("destroy_process_group", script.destroy_process_group)
    _replace("new_group", script.new_group)
    if script.job.ddp_arguments or script.job.comm_hook is not None:
        DistributedDataParallel.__init__ = _around(DistributedDataParallel.__init__, script.wrap_in_ddp)  # type: ignore[method-assign]
    if script.job.profile == "torch":  # already now, since the script may make its own before it joins a group
        for profiler in (torch.autograd.profiler.profile, torch.autograd.profiler.emit_nvtx):
            profiler.__init__ = _around(profiler.__init__, script.make_profiler)  # type: ignore[method-assign]
    patches.attach(None)
    if watched.watch.given:
        spawning.see_torch_spawn(lambda: watched.has_joined)
    if watched.recorder is not None:
        script.observe(watched.watch.rank, int(os.environ.get("WORLD_SIZE", 1)))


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
        self._watched = watched
        self.job = Job.from_dict(RunFolder(Path(watched.watch.folder)).read_job())
        self._observer: Observer | None = None
        self._probe: BucketProbe | None = None
        self._backend: str | None = None
        self._made_a_profiler = False
        side = self.job.workload.arguments.get("verify_as")
        self._updates = Updates(is_reference=side == "reference") if side else None

    def observe(self, rank: int, world_size: int) -> None:
        assert self._watched.recorder is not None
        self._info, self._files = _rank_info(rank, world_size), self._watched.files
        self._add_step: Callable[[str], None] | None = None
        if self.job.workload.arguments.get("stop_after_steps"):
            self._probe = BucketProbe(self._files) if self.job.probe_buckets else None
            self._observer = Stopper(self._watched, self._write_step, self.job, self._probe)
            if self._updates:
                self._updates.follow(self._files, self.job.total_steps, self._observer.exit)
        else:
            self._observer = Observer(self._watched.recorder, self._write_step)
        if self.job.profile == "torch":
            self._observer.trace = ScriptTrace(self._watched.recorder, self._files, self.job.warmup_steps)
            patches.follow_ranges()
            if self._made_a_profiler:
                self._observer.trace.another_profiler_made()
        self._watched.before_end = self._observer.drain
        patches.attach(self._observer)

    def init_process_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if arguments.get("backend") == "fake" or dist.is_initialized() or spawning.is_helper():
            return call()
        if self.job.timeout_s is not None:
            arguments["timeout"] = timedelta(seconds=self.job.timeout_s)
        if self._watched.recorder is None and multiprocessing.parent_process() is not None:
            spawning.take_back_given_variables(but=_read_by(arguments))
        if found := find_world(arguments):
            self._joining(*found, arguments)
        result = call()
        self._watched.has_joined = True
        Watch.amend(member=os.getpid())
        if found is None and dist.is_initialized():  # MPI tells the rank
            self._joining(dist.get_rank(), describe_world(dist.get_world_size(), "mpi"), {"init_method": "mpi"})
        if recorder := self._watched.recorder:
            recorder.joined()
            self._backend = dist.get_backend()
            recorder.safely(self._describe)
        return result

    def _joining(self, rank: int, world: World, arguments: dict[str, Any]) -> None:
        watched = self._watched
        if spawning.is_surplus(watched.watch, rank, world.address):
            if spawning.dismiss(watched.watch):
                os._exit(0)
            return
        if watched.recorder is None:
            with suppress(Exception):  # as when the run folder is gone
                watched.become_rank(rank, world)
                self.observe(rank, world.size)
        if watched.is_launched and watched.watch.placed_by_lab and self._shares_a_gpu(arguments):
            pose_as_a_host(self._info)
        if recorder := watched.recorder:
            recorder.joining(world.size, address_in(arguments))
            recorder.safely(self._describe)  # settings that differ between ranks can hang this very call
        if (arguments.get("init_method") or "env://").startswith("env://") and arguments.get("store") is None:
            with suppress(OSError):  # torch will meet the same obstacle, and say so in its own words
                meet_on_loopback(rank, arguments.get("timeout") or timedelta(minutes=30))

    def _shares_a_gpu(self, arguments: dict[str, Any]) -> bool:
        """Whether the lab has put more ranks on this host than it has GPUs."""
        if "nccl" not in str(arguments.get("backend") or "nccl") or not dist.is_nccl_available():
            return False
        # A scheduler, or the script itself, may show each rank only the GPU that is its own.
        visible = torch.cuda.device_count()
        may_be_bound = self.job.launcher.name in ("slurm", "mpirun") or _has_chosen_its_gpu()
        return self._info.local_world_size > visible > (1 if may_be_bound and not _has_one_gpu() else 0)

    def destroy_process_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        recorder, observer = self._watched.recorder, self._observer
        if recorder and observer and arguments.get("group") in (None, dist.group.WORLD):
            self._watched.crashed(sys.exc_info()[1], fatal=False)  # from a `finally`
            Watch.amend(member=None)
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
            self._probe.follow(model, own_caps_mb)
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

    def make_profiler(self, call: Callable[[], Any], _arguments: dict[str, Any]) -> None:
        self._made_a_profiler = True
        if self._observer and self._observer.trace:
            self._observer.recorder.safely(self._observer.trace.another_profiler_made)
        call()

    def _write_step(self, step: StepEnd, figures: StepFigures) -> None:
        if self._add_step is None:
            self._describe()  # now with the script's device and threads
            self._add_step = self._files.open_steps()
        self._add_step(figures.line(step, is_warmup=step.step < self.job.warmup_steps))

    def _describe(self) -> None:
        device = (self._observer and self._observer.device.gpu) or torch.device("cpu")
        env = machine.describe(self._info, device, launcher=self.job.launcher.name, backend=self._backend)
        self._files.write_json("env", env)


def _has_one_gpu() -> bool:
    with suppress(OSError):
        return len(os.listdir("/proc/driver/nvidia/gpus")) == 1
    return False


def _has_chosen_its_gpu() -> bool:
    at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
    visible = os.environb.get(b"CUDA_VISIBLE_DEVICES")
    return visible is not None and b"CUDA_VISIBLE_DEVICES=" + visible not in at_start


def _rank_info(rank: int, world_size: int) -> RankInfo:
    """Ranks whose launcher says nothing of their host were spawned on one."""
    info = find_rank_info(os.environ)
    if info is not None and (info.rank, info.world_size) == (rank, world_size):
        return info
    return RankInfo(rank, world_size, rank, world_size)


def _read_by(arguments: dict[str, Any]) -> list[str]:
    """The variables that this call of init_process_group counts on."""
    return [name.upper() for name in ("rank", "world_size") if arguments.get(name, -1) in (None, -1)]
