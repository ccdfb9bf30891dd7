"""Finished and unfinished runs as plain data."""

import dataclasses
import math
import os
import typing
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ddp_lab.analysis.metrics import with_costs
from ddp_lab.analysis.plain_text import printable
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import name_some
from ddp_lab.core.runs.files import read_json
from ddp_lab.core.runs.folder import JOB_FILE, SWEEP_FILE, RankFiles, RunFolder, find_runs
from ddp_lab.core.runs.git_state import read_git_state
from ddp_lab.core.runs.records import Finding, Result, Status, restore
from ddp_lab.core.source_hashes import COMMAND_FILE

SCRIPT = "the script"  # among the names of modules
# These tell ranks or launches apart, and say nothing of the machine.
_OF_THE_LAUNCH = {
    "CUDA_VISIBLE_DEVICES",
    "GROUP_RANK",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NCCL_DEBUG_FILE",
    "NCCL_HOSTID",
    "RANK",
    "WORLD_SIZE",
}


@dataclass(frozen=True)
class Run:
    name: str  # its path, without what all runs' paths share
    folder: RunFolder
    config: dict[str, Any]  # keys as on the command line
    result: Result | None
    source: str = ""  # the given folder that it was found in
    typed_keys: frozenset[str] = frozenset()  # those that its command line set
    is_paired: bool = False  # it ran in a round of repeat=auto
    sweep_started: str = ""  # tells apart the starts of a sweep that was continued

    @property
    def status(self) -> str:
        return self.result.status if self.result else "unfinished"

    @property
    def ranks(self) -> list[RankFiles]:
        return list(map(self.folder.rank, range(self.result.world_size if self.result else self.config["world_size"])))

    @cached_property
    def sweep(self) -> Path:
        """The folder of its sweep, or else the one that it lies in."""
        above = self.folder.path.absolute().parents
        return next((path for path in above if os.path.exists(path / SWEEP_FILE)), above[0])

    @cached_property
    def software(self) -> dict[str, str]:
        """Versions and the kind of device, on rank 0. Runs that differ in these are never averaged together."""
        env = self._env
        found = {f"{name}_version": version for name, version in _mapping(env.get("versions")).items()}
        found |= {"device_name": env.get("device_name"), "backend_used": env.get("backend")}
        found["device_type"] = str(env.get("device") or "").partition(":")[0]
        if env and self.result and self.config.get("launcher") == "command":
            found["ranks"] = self.result.world_size  # the command chose it, so the config does not say
        return {name: str(value) for name, value in found.items() if value}

    @cached_property
    def code(self) -> dict[str, str] | None:
        """The hashes of the script and of the user's modules, by name. None if the run has no record of them."""
        if not (code := _mapping(self._env.get("code"))):
            return None
        hashes = {SCRIPT: code.get("script_sha256")} | _mapping(code.get("modules"))
        hashes |= _mapping(read_json(self.folder.path / COMMAND_FILE))
        return {name: str(digest) for name, digest in hashes.items() if digest}

    @cached_property
    def surroundings(self) -> dict[str, str] | None:
        """Rank 0's commit, cores, threads, and variables of the network and of torch. None if it never got so far."""
        if not self._env:
            return None
        found = {name: self._env.get(name) for name in ("cores", "threads")} | _mapping(self._env.get("variables"))
        if commit := (git := read_git_state(self.folder)).get("commit"):
            found["git_commit"] = str(commit)[:12] + ("-dirty" if git.get("dirty") else "")
        return {name: str(value) for name, value in found.items() if value is not None and name not in _OF_THE_LAUNCH}

    @cached_property
    def findings(self) -> list[Finding]:
        """Without a result, those that were seen while it ran."""
        if self.result:
            return self.result.findings
        seen = (sighting.finding for sighting in self.folder.read_sightings())
        return sorted({f.kind: f for f in seen if _is_sound(f)}.values(), key=lambda f: f.severity != "error")

    @cached_property
    def _env(self) -> dict[str, Any]:
        return self.folder.rank(0).read_env()


def read_runs(paths: Iterable[str | Path]) -> tuple[list[Run], list[str]]:
    """The runs in and below `paths`, and warnings of what cannot be read."""
    found: dict[str, tuple[RunFolder, str]] = {}
    runs, warnings = [], []
    for path in paths:
        if not os.path.exists(os.path.expanduser(path)):
            raise InvalidInput(f"{path} is not a folder. Give the folder of a run or of a sweep.")
        try:
            folders = find_runs([path])
        except (InvalidInput, OSError) as error:
            warnings.append(_explain(path, error))
            continue
        for folder in [*folders, *_without_job(folders, Path(path).expanduser())]:
            found.setdefault(os.path.realpath(folder.path), (folder, os.path.normpath(path)))
    no_numbers = defaultdict(list)
    for folder, source in found.values():
        try:
            job, result = folder.read_job(), _read_result(folder)
        except (InvalidInput, OSError) as error:
            warnings.append(_explain(folder.path, error))
            continue
        if result:
            for name, value in result.metrics.items():
                if value is not None and not is_number(value):  # null is how the lab itself writes NaN
                    no_numbers[name].append(str(folder.path))
            numbers = {name: value for name, value in result.metrics.items() if is_number(value)}
            result = dataclasses.replace(result, metrics=with_costs(numbers))
        origin = _mapping(job.get("origin"))
        is_paired, started = origin.get("paired") is True, str(origin.get("sweep_started"))
        runs.append(Run("", folder, flatten_job(job), result, source, _typed_keys(job), is_paired, started))
    warnings += [
        f"{name} is left out of {name_some(where, 2)}: in result.json it is no finite number."
        for name, where in no_numbers.items()
    ]
    if not runs:
        reason = warnings[0] if warnings else "No folder was given. Give the folder of a run or of a sweep."
        raise InvalidInput(printable(reason))
    return named(runs), warnings


def named(runs: Sequence[Run]) -> list[Run]:
    paths = [os.path.abspath(run.folder.path) for run in runs]
    shared = os.path.join(os.path.commonpath([os.path.dirname(path) for path in paths]), "")
    return [dataclasses.replace(run, name=path.removeprefix(shared)) for run, path in zip(runs, paths, strict=True)]


def flatten_job(job: Mapping[str, Any]) -> dict[str, Any]:
    flat = _flatten({key: value for key, value in job.items() if key != "origin"})
    return {**flat, "strategy": flat.get("strategy", "ddp")}  # the only one before it had a key


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def as_numbers(texts: Sequence[str]) -> list[float] | None:
    """None unless each is a finite number, and those that differ as text, like 1.1 and 1.10, still do."""
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) and len(set(numbers)) == len(set(texts)) else None


def _typed_keys(job: Mapping[str, Any]) -> frozenset[str]:
    overrides = _mapping(job.get("origin")).get("overrides")
    words = overrides if isinstance(overrides, list) else []
    return frozenset(str(word).lstrip("+~").partition("=")[0] for word in words)


def _without_job(folders: Sequence[RunFolder], given: Path) -> list[RunFolder]:
    """A sweep's jobs that lost their job.json on the way here, and would else go missing in silence."""
    paths, lost = {folder.path for folder in folders}, []
    for sweep in {path.parent for path in paths if path != given}:
        with suppress(OSError):
            for path in sorted(set(sweep.iterdir()) - paths) if (sweep / SWEEP_FILE).exists() else ():
                if path.name.isdigit() and path.is_dir() and not any(path.glob(f"*/{JOB_FILE}")):
                    lost.append(RunFolder(path))
    return lost


def _read_result(folder: RunFolder) -> Result | None:
    result = folder.read_result()
    if result is None and not (folder.path / "result.json").exists():
        return None
    if (
        result is None
        or result.status not in typing.get_args(Status)
        or not all(isinstance(part, dict) for part in (result.metrics, result.tables, result.drill or {}))
        or not all(map(_is_sound, result.findings))
    ):
        raise InvalidInput(f"{folder.path} has a damaged result.json. Copy the folder again.")
    return result


def _is_sound(finding: Finding) -> bool:
    try:
        return bool(restore(Finding, vars(finding), strict=True))
    except TypeError:
        return False


def _explain(path: str | Path, error: Exception) -> str:
    return f"{path} cannot be read: {error.strerror}." if isinstance(error, OSError) else str(error)


def _mapping(node: Any) -> dict[str, Any]:
    return node if isinstance(node, dict) else {}


def _flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif key == "_name_":
            flat[prefix.removesuffix(".")] = value
        elif key != "_target_":
            flat[f"{prefix}{key}"] = value
    return flat
