"""Finds a job's ranks on this host, from any one of its processes."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some
from ddp_lab.core.rank_info import RankInfo, find_rank_info
from ddp_lab.launch.live.sampling import spawn_index


@dataclass(frozen=True)
class LocalJob:
    name: str  # the same on all of its hosts
    world_size: int
    ranks: dict[int, psutil.Process]
    exited: list[int]
    ras_address: str | None


class _Place(NamedTuple):
    """A process's, by its environment. A rank shares it with its wrapper scripts and its data-loading workers."""

    job: str
    info: RankInfo


def find_job(pid: int) -> LocalJob:
    try:
        process = psutil.Process(pid)
        slurm_job = process.environ().get("SLURM_JOB_ID")
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InvalidInput(f"There is no process {pid} on this host.") from None
    except psutil.AccessDenied:
        raise InvalidInput(f"Process {pid} is another user's. Run this as that user, or with sudo.") from None
    place, jobs = _place_of(process), _jobs_among(_family(process))
    if place and jobs.keys() <= {place.job}:  # it is a rank, and its siblings are below its launcher
        launcher = next((parent for parent in process.parents() if _place_of(parent) != place), process)
        jobs = {job: ranks for job, ranks in _jobs_among(_family(launcher)).items() if job == place.job}
    if not jobs and slurm_job:  # srun's tasks are children of Slurm's daemon
        jobs = _jobs_among(each for each in _own_processes() if _environ(each).get("SLURM_JOB_ID") == slurm_job)
        if own := _place_of(psutil.Process()):  # the step that looks
            jobs.pop(own.job, None)
    if not jobs and (spawned := _spawned(process)):
        return spawned
    if not jobs:
        raise InvalidInput(
            f"Process {pid} is no rank, and none is below it. Give the id of torchrun, mpirun or a rank. "
            "A rank is known by the variables that its launcher gave it, such as RANK; for any other, use `watch`."
        )
    if len(jobs) > 1:
        choices = [str(min(each.pid for each in ranks.values())) for ranks in jobs.values()]
        raise InvalidInput(f"Process {pid} runs {len(jobs)} jobs. Give a rank of one of them: {name_some(choices)}.")
    [(name, ranks)] = jobs.items()
    environ, size = _environ(next(iter(ranks.values()))), next(iter(ranks)).world_size
    by_rank = {info.rank: ranks[info] for info in sorted(ranks, key=lambda info: info.rank)}
    # torchrun ends all when one fails, so a rank that it started here and that is gone has succeeded.
    started = {info.rank - info.local_rank + local for info in ranks for local in range(info.local_world_size)}
    exited = sorted(started.intersection(range(size)) - by_rank.keys()) if "TORCHELASTIC_RUN_ID" in environ else []
    return LocalJob(name, size, by_rank, exited, environ.get("NCCL_RAS_ADDR"))


def _spawned(process: psutil.Process) -> LocalJob | None:
    """Such ranks are told their number as an argument, and set the variables where no other process sees them."""
    spawner = next(iter(_parents(process)), process) if spawn_index(process.pid) is not None else process
    children = [each for each in _family(spawner) if _parents(each)[:1] == [spawner]]
    ranks = {index: each for each in children if (index := spawn_index(each.pid)) is not None}
    if not ranks:
        return None
    address = _environ(spawner).get("NCCL_RAS_ADDR")
    return LocalJob(f"spawn {spawner.pid}", max(ranks) + 1, dict(sorted(ranks.items())), [], address)


def _jobs_among(processes: Iterable[psutil.Process]) -> dict[str, dict[RankInfo, psutil.Process]]:
    """Launchers nest, as in `srun torchrun`, so a process with another job's ranks below it is no rank."""
    places = {each: place for each in processes if each.pid != os.getpid() and (place := _python_place(each))}
    above = {each: [parent for parent in _parents(each) if parent in places] for each in places}
    launchers = {
        places[parent].job for each in places for parent in above[each] if places[parent].job != places[each].job
    }
    jobs: dict[str, dict[RankInfo, psutil.Process]] = defaultdict(dict)
    for each in sorted(places, key=lambda each: len(above[each])):
        if places[each].job not in launchers:
            jobs[places[each].job].setdefault(places[each].info, each)
    return jobs


def _python_place(process: psutil.Process) -> _Place | None:
    with suppress(psutil.Error):
        if os.path.basename(process.exe()).startswith("python"):
            return _place_of(process)
    return None


def _place_of(process: psutil.Process) -> _Place | None:
    environ = _environ(process)
    info = find_rank_info(environ)
    return (
        _Place(f"{info.starter} {info.identity(environ)}", info) if info and 0 <= info.rank < info.world_size else None
    )


def _environ(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:  # it has just ended, or is another user's
        return {}


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _parents(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.parents()
    except psutil.Error:
        return []


def _own_processes() -> list[psutil.Process]:
    return [
        each for each in psutil.process_iter(["uids"]) if each.info["uids"] and each.info["uids"].real == os.getuid()
    ]
