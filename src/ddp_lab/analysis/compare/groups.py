"""Runs that are repeats of one another, and what tells one such group from the next."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ddp_lab.analysis.compare.intervals import typical
from ddp_lab.analysis.runs import Run
from ddp_lab.core.job import GROUPS
from ddp_lab.core.schema import show

OF_THE_SWEEP = ("repeat_max_rounds", "repeat_max_s", "skip_finished", "output_root")  # and no part of any job
_MOST_KEYS_IN_FULL = 4
_CONSTANTS = {None: "null", True: "true", False: "false"}


@dataclass(eq=False)
class Group:
    config: dict[str, str]  # values as on the command line
    software: dict[str, str]
    runs: list[Run] = field(default_factory=list)
    in_baseline: bool = False  # it was found in the --baseline folder
    label: str = ""
    code: dict[str, str] | None = None  # of all its runs

    def admits(self, run: Run) -> bool:
        """Given the same config. A run that died before it described itself fits anywhere."""
        if not (self.software and run.software):
            return True
        return agree(self.software, run.software) and _same_code(self.code, run.code)

    def add(self, run: Run) -> None:
        self.software |= run.software
        self.code = self.code if run.code is None else (self.code or {}) | run.code
        self.runs.append(run)

    @cached_property
    def passed(self) -> list[Run]:
        return [run for run in self.runs if run.status == "passed"]

    def values(self, metric: str) -> list[float]:
        """One for each run that passed."""
        return [run.result.metrics[metric] for run in self.passed if run.result and metric in run.result.metrics]

    def by_round(self, metric: str) -> dict[Hashable, float]:
        """The same by round. A round ends with its sweep: runs that a later start adds to it may be hours away."""
        rounds: dict[Hashable, list[float]] = defaultdict(list)
        for run in self.passed:
            if run.result and metric in run.result.metrics:
                key = (run.sweep, run.sweep_started, str(run.config.get("repeat"))) if run.is_paired else run.name
                rounds[key].append(run.result.metrics[metric])
        return {key: typical(values) or 0.0 for key, values in rounds.items()}  # a sweeper may try a setting twice

    @property
    def is_paired(self) -> bool:
        return any(run.is_paired for run in self.runs)

    @property
    def has_failed(self) -> bool:
        return any(run.status in ("failed", "invalid", "unsupported") for run in self.runs)

    @cached_property
    def metric_names(self) -> set[str]:
        return {name for run in self.passed if run.result for name in run.result.metrics}

    @cached_property
    def surroundings(self) -> dict[str, list[str]]:
        """The values that each has among the runs, which should be one."""
        known = [run.surroundings for run in self.runs if run.surroundings is not None]
        names = dict.fromkeys(name for found in known for name in found)
        return {name: list(dict.fromkeys(found.get(name, "unset") for found in known)) for name in names}

    @cached_property
    def environment(self) -> dict[str, str]:
        return self.software | {name: " or ".join(values) for name, values in self.surroundings.items()}

    @cached_property
    def facts(self) -> dict[str, str]:
        return self.environment | self.config

    @property
    def status(self) -> str:
        counts = Counter(run.status for run in self.runs)
        return self.runs[0].status if len(self.runs) == 1 else ", ".join(f"{n} {word}" for word, n in counts.items())

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(run.source for run in self.runs))


def group_runs(runs: Sequence[Run], in_baseline: bool = False) -> list[Group]:
    """In the order of their first runs."""
    groups: list[Group] = []
    by_config: dict[frozenset[tuple[str, str]], list[Group]] = defaultdict(list)
    for run in runs:
        config = settings(run.config)
        alike = by_config[frozenset(config.items())]
        group = next((group for group in alike if group.admits(run)), None)
        if group is None:
            alike.append(group := Group(config, {}, in_baseline=in_baseline))
            groups.append(group)
        group.add(run)
    return groups


def name_code(groups: Sequence[Group]) -> None:
    """Gives each group's `software` a short hash as its `code`, which groups with the same code share."""
    versions: dict[str, dict[str, str] | None] = {}
    for group in (group for group in groups if group.software):
        name = next((name for name, code in versions.items() if _same_code(code, group.code)), None)
        if group.code is None:
            name = "unrecorded"
            versions[name] = None
        else:
            name = name or hashlib.sha256(ascii(sorted(group.code.items())).encode()).hexdigest()[:8]
            versions[name] = (versions.get(name) or {}) | group.code
        group.software["code"] = name


def changed_code(one: Group, other: Group) -> list[str]:
    ours, theirs = one.code or {}, other.code or {}
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


def changed_midway(groups: Sequence[Group]) -> list[str]:
    """The files, or else the software, whose change has split one setting of a sweep into two groups."""
    first: dict[frozenset[tuple[str, str]], Group] = {}
    for group in (group for group in groups if group.passed):
        if (other := first.setdefault(frozenset(group.config.items()), group)) is not group:
            software = [name for name, value in group.software.items() if other.software.get(name, value) != value]
            return changed_code(group, other) or software
    return []


def _same_code(one: Mapping[str, str] | None, other: Mapping[str, str] | None) -> bool:
    """Runs without a record may have had any code, so they are no repeats of runs with one."""
    return one is other if one is None or other is None else agree(one, other)


def settings(config: Mapping[str, Any]) -> dict[str, str]:
    """The part of a config that repeats share."""
    return {
        key: _CONSTANTS[value] if value is None or isinstance(value, bool) else show(value)
        for key, value in config.items()
        if key not in ("repeat", *OF_THE_SWEEP) and not key.endswith(".output_dir")
    }


def agree(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """A version or a hash is recorded only if the module was loaded, and none by a run that died early."""
    return all(other.get(name, value) == value for name, value in one.items())


def is_free_form(key: str) -> bool:
    """A key that users make up, so that its absence is their choice and not an older release's doing."""
    return key.startswith(("env.", "args.")) or key.count(".") > 1


def differing_config(groups: Sequence[Group]) -> list[str]:
    """A key that only follows from another choice, as precision.tf32 does from precision, is left out."""
    differing = []
    for key in dict.fromkeys(key for group in groups for key in group.config):
        option, always = key.partition(".")[0] if "." in key else "", is_free_form(key)
        values = defaultdict(set)
        for group in groups:
            if always or key in group.config:
                values[group.config.get(option)].add(group.config.get(key))
        if any(len(seen) > 1 for seen in values.values()):
            differing.append(key)
    return differing


def newer_keys(groups: Sequence[Group]) -> list[str]:
    """Those that a later release added: some groups lack them though they chose the same options."""
    newer = []
    for key in dict.fromkeys(key for group in groups for key in group.config if not is_free_form(key)):
        option = key.partition(".")[0] if "." in key else ""
        having = {group.config.get(option) for group in groups if key in group.config}
        if any(key not in group.config and group.config.get(option) in having for group in groups):
            newer.append(key)
    return newer


def differing_environment(groups: Sequence[Group], keys: Sequence[str]) -> list[str]:
    """Without what merely repeats one of the config's differing `keys`."""
    software = dict.fromkeys(name for group in groups for name in group.software)
    names = [name for name in software if len({g.software[name] for g in groups if name in g.software}) > 1]
    known = [group for group in groups if group.surroundings]
    for name in dict.fromkeys(name for group in known for name in group.surroundings):
        if len({group.environment.get(name) for group in known}) > 1:
            names.append(name)
    said = {key.removeprefix("env.") for key in keys if key.startswith("env.")}
    said |= {"threads"} if "OMP_NUM_THREADS" in {*names, *said} else set()
    said |= {name for name, key in (("backend_used", "backend"), ("device_type", "device")) if key in keys}
    return [name for name in names if name not in said]


def naming_keys(groups: Sequence[Group], keys: Sequence[str]) -> list[str]:
    """Those of the differing `keys` that were typed, and as few more as tell the groups apart."""

    def kinds(chosen: Sequence[str]) -> int:
        return len({tuple(map(group.config.get, chosen)) for group in groups})

    typed = {key for group in groups for key in group.runs[0].typed_keys} | {"label", *GROUPS}
    chosen = [key for key in keys if key in typed]
    for key in keys:
        if key not in chosen and kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return sorted(chosen, key=lambda key: key != "workload")


def label_groups(groups: Sequence[Group], keys: Sequence[str]) -> None:
    """Name each by its `keys` and its side, and by its software where that is all that differs."""
    sides, usual = _side_names(groups), _going_without_saying(groups, keys)
    for group in groups:
        own = [key for key in keys if key in group.runs[0].typed_keys or group.config.get(key) != usual.get(key)]
        if group.config.get("workload.stop_after_steps") == "false" and "steps" not in group.runs[0].typed_keys:
            own = [key for key in own if key != "steps"]  # a script that runs to its own end
        words = [f"{key}={group.config[key]}" for key in own if key in group.config and key != "label"]
        if group.config.get("label", "null") != "null":
            words.insert(0, group.config["label"])
        group.label = ": ".join(filter(None, (sides.get(group.in_baseline), " ".join(words))))
    namesakes = defaultdict(list)
    for group in groups:
        namesakes[group.label].append(group)
    for alike in namesakes.values():
        names = [name for name in differing_environment(alike, keys) if any(name in g.software for g in alike)]
        for group in alike:
            words = [group.label, *(f"{name}={group.software[name]}" for name in names if name in group.software)]
            first = group.runs[0]
            given = str(first.result.label or "") if first.result and len(groups) == 1 else ""
            group.label = " ".join(filter(None, words)) or given or ("default" if keys else first.name)


def _going_without_saying(groups: Sequence[Group], keys: Sequence[str]) -> dict[str, str | None]:
    """Unrelated runs differ in too many keys to read. Their labels then leave out each key's usual, untyped value."""
    usual = {}
    for key in keys if len(keys) > _MOST_KEYS_IN_FULL else ():
        having = (group for group in groups if key in group.config or is_free_form(key))
        untyped = Counter(group.config.get(key) for group in having if key not in group.runs[0].typed_keys)
        if untyped and key != "workload":
            usual[key] = untyped.most_common(1)[0][0]
    return usual


def _side_names(groups: Sequence[Group]) -> dict[bool, str]:
    """By `in_baseline`: the name of the folder that holds that side, if it holds no other."""
    before, after = (
        [os.path.abspath(run.folder.path) for group in groups if group.in_baseline == side for run in group.runs]
        for side in (True, False)
    )
    if not before:
        return {}
    ours, theirs = Path(os.path.commonpath(before)), Path(os.path.commonpath(after))
    if ours.name == theirs.name or ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
        return {True: "baseline", False: "candidate"}
    return {True: ours.name, False: theirs.name}
