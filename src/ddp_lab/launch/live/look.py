"""One look at a job's ranks on this host."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from ddp_lab.analysis.sources.snapshot import Member, Snapshot
from ddp_lab.launch.live.ranks import LocalJob, find_job
from ddp_lab.launch.live.ras import RasError, ask_ras
from ddp_lab.launch.live.sampling import sample_rank

SECONDS = 4.0


def look(pid: int, seconds: float = SECONDS) -> Snapshot:
    """`pid` is the job's launcher, or any of its ranks."""
    job = find_job(pid)
    with ThreadPoolExecutor(len(job.ranks)) as pool:
        sampling = [pool.submit(sample_rank, rank, process.pid, seconds) for rank, process in job.ranks.items()]
        communicators, nccl_worked, ras_note = _count_twice(job, seconds)
        ranks, notes = zip(*(each.result() for each in sampling), strict=True)
    return Snapshot(
        socket.gethostname(),
        job.name,
        job.world_size,
        time.time(),
        seconds,
        list(ranks),
        job.exited,
        communicators,
        nccl_worked,
        list(dict.fromkeys(filter(None, (*notes, ras_note)))),
    )


def _count_twice(job: LocalJob, seconds: float) -> tuple[list[list[Member]], bool, str | None]:
    """Ranks that are at work differ too, so the counts mean a hang only if they stand still."""
    pids, deadline = [process.pid for process in job.ranks.values()], time.monotonic() + seconds
    try:
        if not (before := ask_ras(pids, job.ras_address)):
            return [], False, None
        time.sleep(max(0.0, deadline - time.monotonic()))
        after = ask_ras(pids, job.ras_address)
    except RasError as error:
        return [], False, str(error)
    pairs = (pair for both in zip(before, after, strict=False) for pair in zip(*both, strict=False))
    return after, any(None not in (old.counts, new.counts) and old != new for old, new in pairs), None
