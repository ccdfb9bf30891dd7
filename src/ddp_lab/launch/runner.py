"""One rank: join the group, instantiate the workload, run it, leave."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.job import Job, add_import_paths
from ddp_lab.core.runs.folder import RankFiles, RunFolder
from ddp_lab.core.runs.records import Report
from ddp_lab.core.secrets import Secrets
from ddp_lab.distributed import machine
from ddp_lab.distributed.backends.placement import complete_rank_info
from ddp_lab.distributed.randomness import seed_everything
from ddp_lab.launch.size_guard import SizeGuard
from ddp_lab.recorder import patches
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.observer import Observer
from ddp_lab.training.context import Context
from ddp_lab.training.recording import LoopHooks


def run_rank(path: Path, recorder: Recorder) -> int:
    """Run this process's rank of the job in `path`, and return its exit status."""
    folder = RunFolder(path)
    files = folder.rank(int(os.environ["RANK"]))
    try:
        written = folder.read_job()
        # What names the run is written to files again, so its secrets stay hidden.
        naming = {key: written[key] for key in ("origin", "label")}
        _run(Job.from_dict(Secrets(os.environ).reveal(written) | naming), files, recorder)
    except (InvalidInput, Unsupported) as error:
        print(error, file=sys.stderr)
        refusal = Report.of_refusal(error)
        refusal.checks = (files.read(Report) or refusal).checks  # one of them may be the reason
        files.write(refusal)
        return 2
    except BaseException as error:
        recorder.crashed(error)
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    recorder.close()
    atexit._run_exitfuncs()  # the rank leaves without the interpreter's teardown
    return 0


def _run(job: Job, files: RankFiles, recorder: Recorder) -> None:
    info = complete_rank_info(job, recorder.joining)
    if info.world_size != job.world_size:
        raise InvalidInput(f"world_size={job.world_size}, but the launcher started {info.world_size} ranks.")
    add_import_paths(job.origin.import_paths)
    workload, precision, backend = job.workload.build(), job.precision.build(), job.backend.build()
    # The warm server loaded torch before this job's variables were set.
    threads = os.environ["OMP_NUM_THREADS"].partition(",")[0]
    torch.set_num_threads(max(1, int(threads)) if threads.isdecimal() else 1)
    machine.keep_freed_memory()
    device = machine.select_device(job.device, info.local_rank)
    observer = Observer(recorder)
    observer.device.adopt(device)
    patches.attach(observer)

    workload.before_joining(files)
    # Already now, since settings that differ between ranks can hang the joining itself.
    files.write_json("env", files.read_env() | machine.describe(info, device, launcher=job.launcher.name, backend=None))
    recorder.joining(info.world_size, f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")
    store = backend.join(job, info, device)
    assert dist.group.WORLD is not None
    patches.follow(dist.group.WORLD)
    recorder.joined()

    def describe() -> None:
        env = machine.describe(info, device, launcher=job.launcher.name, backend=backend.name_in_use())
        env["versions"] |= backend.versions()
        files.write_json("env", files.read_env() | env)

    def progressed() -> None:
        recorder.progress += 1
        recorder.set_patient(False)

    describe()
    ctx = Context(
        rank=info.rank,
        world_size=info.world_size,
        local_rank=info.local_rank,
        local_world_size=info.local_world_size,
        device=device,
        dtype=getattr(torch, precision.parameters),
        job=job,
        log=_logger(job, info.rank),
        precision=precision,
        files=files,
        store=store,
        on_progress=progressed,
    )
    if choices := backend.choices(device):
        ctx.add_info(**choices)
    guards = [SizeGuard(count)] if (count := backend.largest_count()) else []
    ctx.hooks = [LoopHooks(observer), *guards, *job.fault.build().hooks(ctx)]
    seed_everything(job.seed)
    gc.freeze()  # else one collection of all that the imports left would fall into some step
    workload.run(ctx)
    describe()  # now with the versions of what the workload imported

    # A DDP wrapper that outlives the group deadlocks in its destructor, so collect it first.
    del workload, ctx
    gc.collect()
    # A rank that leaves without this hangs NCCL peers that are still in the last collective.
    dist.barrier()
    recorder.safely(observer.drain)
    recorder.safely(observer.collectives.forget)
    recorder.left()
    backend.leave()


def _logger(job: Job, rank: int) -> logging.Logger:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(message)s"))
    log = logging.getLogger("ddp_lab")
    log.addHandler(handler)
    log.setLevel((job.log_level if rank == 0 else job.log_level_replica).upper())
    log.propagate = False
    return log
