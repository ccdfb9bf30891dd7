"""`skip_finished`: what an earlier start of a sweep left in its folder."""

import fcntl
import itertools
import json
import os
import shutil
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ddp_lab.analysis.runs import Run, flatten_job, read_runs
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.runs.files import to_json
from ddp_lab.core.runs.folder import JOB_FILE, SWEEP_FILE
from ddp_lab.core.secrets import Secrets


@contextmanager
def sole_use(sweep: Path) -> Iterator[None]:
    """Held while a sweep runs, so that a second start cannot take its running job for an interrupted one."""
    try:
        file = (sweep / SWEEP_FILE).open("ab")
    except OSError as error:
        raise InvalidInput(f"Cannot write to {sweep}: {error.strerror}. Copy it to where you can.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"The sweep in {sweep} is still running. Let it end, or stop it first.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


class EarlierJobs:
    """A job is known by its whole config and not by its number, so the sweep may have grown or been reordered."""

    def __init__(self, sweep: Path | None = None) -> None:
        self._finished: dict[str, list[Run]] = defaultdict(list)
        self._unfinished: dict[str, list[Run]] = defaultdict(list)
        if sweep is None:
            return
        for mark in list(sweep.glob(f"*/{JOB_FILE}")):
            if mark.stat().st_size == 0:  # claimed, and stopped before the job was written
                _pack_away(mark.parent)
        with suppress(InvalidInput):  # it holds no job yet
            for run in read_runs([sweep])[0]:
                shelf = self._unfinished if run.status in ("unfinished", "interrupted") else self._finished
                shelf[_identity(run.config)].append(run)

    def take_finished(self, job: Job) -> Run | None:
        """A job that failed is finished too: running it until it passes would hide the failure."""
        runs = self._finished.get(_identity_of(job)) if self._finished else None
        return runs.pop(0) if runs else None

    def make_room(self, job: Job, *, outlives_the_sweep: bool) -> None:
        """Pack away an unfinished attempt, unless a scheduler may still be running it."""
        runs = self._unfinished.get(_identity_of(job)) if self._unfinished else None
        if runs and ((run := runs.pop(0)).result or not outlives_the_sweep):
            _pack_away(run.folder.path)


def _identity_of(job: Job) -> str:
    return _identity(flatten_job(json.loads(to_json(Secrets(os.environ).hide(job.to_dict())))))


def _identity(config: Mapping[str, Any]) -> str:
    return json.dumps({k: v for k, v in config.items() if k not in ("skip_finished", "output_root")}, sort_keys=True)


def _pack_away(folder: Path) -> None:
    """In an archive its logs are kept, and nothing takes it for a run."""
    archives = (folder.with_name(f"{folder.name}.attempt{number}.tar") for number in itertools.count(1))
    try:
        with tarfile.open(next(path for path in archives if not path.exists()), "x") as archive:
            archive.add(folder, folder.name)
        shutil.rmtree(folder)
    except OSError as error:
        raise InvalidInput(f"Cannot pack away the unfinished {folder}: {error.strerror}. Move it yourself.") from None
