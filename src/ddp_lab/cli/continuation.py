"""`skip_finished`: what an earlier start of a sweep left in its folder."""

import fcntl
import functools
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

from omegaconf import OmegaConf

from ddp_lab.analysis.compare.groups import OF_THE_SWEEP
from ddp_lab.analysis.runs import Run, flatten_job, read_runs
from ddp_lab.cli.composer import Composer
from ddp_lab.core.errors import ConfigError, InvalidInput
from ddp_lab.core.job import GROUPS, Job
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
    """A job is known by its whole config and not by its number, so the sweep may have grown or been reordered.

    An earlier release's job lacks the newer keys. It is the same job as one that leaves those at their defaults.
    """

    def __init__(self, composer: Composer, sweep: Path | None = None) -> None:
        self._composer = composer
        self._finished: dict[str, list[Run]] = defaultdict(list)
        self._unfinished: dict[str, list[Run]] = defaultdict(list)
        self._key_sets: set[frozenset[str]] = set()
        if sweep is None:
            return
        for mark in list(sweep.glob(f"*/{JOB_FILE}")):
            if mark.stat().st_size == 0:  # claimed, and stopped before the job was written
                _pack_away(mark.parent)
        with suppress(InvalidInput):  # it holds no job yet
            for run in read_runs([sweep])[0]:
                shelf = self._unfinished if run.status in ("unfinished", "interrupted") else self._finished
                shelf[_identity(run.config)].append(run)
                self._key_sets.add(frozenset(run.config))

    def take_finished(self, job: Job) -> Run | None:
        """A job that failed is finished too: running it until it passes would hide the failure."""
        return self._take(self._finished, job)

    def make_room(self, job: Job, *, outlives_the_sweep: bool) -> None:
        """Pack away an unfinished attempt, unless a scheduler may still be running it."""
        if (run := self._take(self._unfinished, job)) and (run.result or not outlives_the_sweep):
            _pack_away(run.folder.path)

    def _take(self, shelf: Mapping[str, list[Run]], job: Job) -> Run | None:
        if not shelf:
            return None
        config = flatten_job(json.loads(to_json(Secrets(os.environ).hide(job.to_dict()))))
        for keys in sorted(self._key_sets, key=len, reverse=True):
            options = tuple(f"{group}={config[group]}" for group in GROUPS if group in keys)
            usual = _defaults(self._composer, options) if keys < config.keys() else {}
            known = {key: value for key, value in config.items() if key in keys or (key, value) not in usual.items()}
            if runs := shelf.get(_identity(known)):
                return runs.pop(0)
        return None


@functools.cache
def _defaults(composer: Composer, options: tuple[str, ...]) -> dict[str, Any]:
    """The keys of a job that chooses these options and sets nothing."""
    try:
        config = composer.compose(options)
    except ConfigError:  # an overlay defines the option
        config = composer.compose([])
    values: Any = OmegaConf.to_container(config)
    return flatten_job(values) | {group: config.hydra.runtime.choices.get(group) for group in GROUPS}


def _identity(config: Mapping[str, Any]) -> str:
    return json.dumps({k: v for k, v in config.items() if k not in OF_THE_SWEEP}, sort_keys=True)


def _pack_away(folder: Path) -> None:
    """In an archive its logs are kept, and nothing takes it for a run."""
    archives = (folder.with_name(f"{folder.name}.attempt{number}.tar") for number in itertools.count(1))
    try:
        with tarfile.open(next(path for path in archives if not path.exists()), "x") as archive:
            archive.add(folder, folder.name)
        shutil.rmtree(folder)
    except OSError as error:
        raise InvalidInput(f"Cannot pack away the unfinished {folder}: {error.strerror}. Move it yourself.") from None
