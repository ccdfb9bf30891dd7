"""Finds a job's ranks on this host, from any one of its processes."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from ddp_lab.analysis.sources.reading import MOST_RANKS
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
    if job := _of_lightning([process, *_parents(process)]):
        return job
    near = _family(process)
    place, jobs = _place_of(process), _jobs_among(near)
    if place and jobs.keys() <= {place.job}:  # it is a rank, and its siblings are below its launcher
        launcher = next((parent for parent in process.parents() if _place_of(parent) != place), process)
        jobs = {job: ranks for job, ranks in _jobs_among(_family(launcher)).items() if job == place.job}
    found = _found(near, jobs) or _found(_family(_spawner_of(process)), {})
    if not found and slurm_job:  # srun's tasks are children of Slurm's daemon
        near = [each for each in _own_processes() if _environ(each).get("SLURM_JOB_ID") == slurm_job]
        own = _place_of(psutil.Process())  # the step that looks
        found = _found(near, {job: ranks for job, ranks in _jobs_among(near).items() if not own or job != own.job})
    if not found:
        raise InvalidInput(
            f"Process {pid} is no rank, and none is below it. Give the id of torchrun, mpirun or a rank. "
            "A rank is known by the variables that its launcher gave it, such as RANK; for any other, use `watch`."
        )
    if len(found) > 1:
        choices = [str(min(each.pid for each in job.ranks.values())) for job in found]
        raise InvalidInput(f"Process {pid} runs {len(found)} jobs. Give a rank of one of them: {name_some(choices)}.")
    return found[0]


def _found(near: list[psutil.Process], jobs: dict[str, dict[RankInfo, psutil.Process]]) -> list[LocalJob]:
    """`jobs` are those that launchers started. Any other Python process may have started its ranks itself."""
    scripts = [each for each in near if each.pid != os.getpid() and _is_python(each)]
    found = [job for each in scripts if (job := _of_lightning([each]))]
    taken = {each for job in found for rank in job.ranks.values() for each in _family(rank)}
    found += [_launched(name, ranks) for name, ranks in jobs.items() if taken.isdisjoint(ranks.values())]
    return found or [job for each in scripts if (job := _spawned(each, f"spawn {each.pid}"))]


def _launched(name: str, ranks: dict[RankInfo, psutil.Process]) -> LocalJob:
    first, process = next(iter(ranks.items()))
    if len(ranks) == first.local_world_size == 1 and (job := _spawned(process, name, first.rank, first.world_size)):
        return job
    environ, size = _environ(process), first.world_size
    by_rank = {info.rank: ranks[info] for info in sorted(ranks, key=lambda info: info.rank)}
    # torchrun ends all when one fails, so a rank that it started here and that is gone has succeeded.
    started = {info.rank - info.local_rank + local for info in ranks for local in range(info.local_world_size)}
    exited = sorted(started.intersection(range(size)) - by_rank.keys()) if "TORCHELASTIC_RUN_ID" in environ else []
    return LocalJob(name, size, by_rank, exited, environ.get("NCCL_RAS_ADDR"))


def _of_lightning(candidates: Iterable[psutil.Process]) -> LocalJob | None:
    """A node's first rank starts the script again for each other one. It gives them a LOCAL_RANK, and no RANK."""
    for parent in filter(_is_python, candidates):
        own, ranks, told = _environ(parent), {0: parent}, {}
        for child in _children(parent):
            environ = _environ(child)
            numbers = [environ.get(name, "") for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")]
            is_started = environ.get("RANK") == own.get("RANK") and numbers[0] not in ("0", own.get("LOCAL_RANK"))
            if is_started and all(map(str.isdecimal, numbers)) and _runs_the_same_script(child, parent):
                ranks[int(numbers[0])], told = child, environ
        if not told or not max(ranks) < (size := int(told["WORLD_SIZE"])) <= MOST_RANKS:
            continue
        on_node = next(count for count in range(max(ranks) + 1, size + 1) if size % count == 0)
        if (first := int(told["NODE_RANK"]) * on_node) < size:
            by_rank = {first + local: ranks[local] for local in sorted(ranks)}
            exited = [first + local for local in range(on_node) if local not in ranks]  # it ends all when one fails
            name = f"lightning {size} {told.get('MASTER_PORT', '')}"
            return LocalJob(name, size, by_rank, exited, told.get("NCCL_RAS_ADDR"))
    return None


def _runs_the_same_script(child: psutil.Process, parent: psutil.Process) -> bool:
    """A helper that a rank starts, such as a logger's, inherits the variables that the script has set."""
    try:
        script = next((word for word in child.cmdline()[1:] if not word.startswith("-")), "")
        return os.path.basename(script).removesuffix(".__main__") in map(os.path.basename, parent.cmdline())
    except psutil.Error:
        return False


def _spawned(spawner: psutil.Process, name: str, node: int = 0, nodes: int = 1) -> LocalJob | None:
    """Such ranks are told their number as an argument, and set the variables where no other process sees them."""
    children = filter(_is_python, _children(spawner))
    ranks = {index: each for each in children if (index := spawn_index(each.pid)) is not None}
    if not ranks or spawn_index(spawner.pid) is not None:  # a rank's forked workers have its stack
        return None
    on_node = max(ranks) + 1
    by_rank = {node * on_node + index: ranks[index] for index in sorted(ranks)}
    return LocalJob(name, nodes * on_node, by_rank, [], _environ(spawner).get("NCCL_RAS_ADDR"))


def _spawner_of(process: psutil.Process) -> psutil.Process:
    """Itself, unless torch.multiprocessing.spawn started it or the rank that forked it."""
    line = [process, *_parents(process)]
    return next((each for each in line if not _is_python(each) or spawn_index(each.pid) is None), process)


def _jobs_among(processes: Iterable[psutil.Process]) -> dict[str, dict[RankInfo, psutil.Process]]:
    """Launchers nest, as in `srun torchrun`, so a process with another job's ranks below it is no rank."""
    scripts = (each for each in processes if each.pid != os.getpid() and _is_python(each))
    places = {each: place for each in scripts if (place := _place_of(each))}
    above = {each: [parent for parent in _parents(each) if parent in places] for each in places}
    launchers = {
        places[parent].job for each in places for parent in above[each] if places[parent].job != places[each].job
    }
    jobs: dict[str, dict[RankInfo, psutil.Process]] = defaultdict(dict)
    for each in sorted(places, key=lambda each: len(above[each])):
        if places[each].job not in launchers:
            jobs[places[each].job].setdefault(places[each].info, each)
    return jobs


def _is_python(process: psutil.Process) -> bool:
    try:
        return os.path.basename(process.exe()).startswith("python")
    except psutil.Error:
        return False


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


def _children(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children()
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
