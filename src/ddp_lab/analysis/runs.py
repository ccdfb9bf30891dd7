"""Finished and unfinished runs as plain data."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_lab.errors import InvalidInput
from ddp_lab.runs.folder import RunFolder, find_runs
from ddp_lab.runs.records import Result


@dataclass(frozen=True)
class Run:
    name: str  # its path, without what all runs' paths share
    folder: RunFolder
    config: dict[str, Any]  # keys as on the command line
    result: Result | None

    @property
    def status(self) -> str:
        return self.result.status if self.result else "unfinished"


def read_runs(paths: Iterable[str | Path]) -> tuple[list[Run], list[str]]:
    """The runs in and below `paths`, and a warning for each that cannot be read."""
    folders = find_runs(paths)
    if not folders:
        raise InvalidInput("No folder was given. Give the folder of a run or of a sweep.")
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(folder.path)) for folder in folders])
    runs, warnings = [], []
    for folder in folders:
        try:
            config = _flatten({key: value for key, value in folder.read_job().items() if key != "origin"})
        except InvalidInput as error:
            warnings.append(str(error))
            continue
        runs.append(Run(os.path.relpath(folder.path, shared), folder, config, folder.read_result()))
    if not runs:
        raise InvalidInput(warnings[0])
    return runs, warnings


def _flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif key == "_name_":
            flat[prefix.removesuffix(".")] = value
        elif key != "_target_":
            flat[f"{prefix}{key}"] = value
    return flat
