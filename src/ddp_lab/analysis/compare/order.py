"""Groups in the order in which their sweep named them. The first is the baseline, so this sets a gate's direction."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.runs import Run
from ddp_lab.core.runs.folder import SWEEP_FILE
from ddp_lab.core.runs.numbering import job_number


def in_sweep_order(groups: Sequence[Group], runs: Sequence[Run]) -> list[Group]:
    """The folders' own order would turn the sides round if job 0 is lost, or if they are named after the overrides."""

    @functools.cache
    def sweep_at(path: Path, source: Path) -> Path | None:
        if not path.is_relative_to(source):
            return None
        return path if os.path.exists(path / SWEEP_FILE) else sweep_at(path.parent, source) if path != source else None

    def place(run: Run) -> tuple[float, int]:
        number = job_number(run.folder)
        return math.inf if number is None else number, len(run.folder.path.name)  # 0, and then a later start's 0-2

    group_of = {run.name: group for group in groups for run in group.runs}
    sweeps: dict[Path, list[Run]] = defaultdict(list)
    for run in runs:
        sweeps[sweep_at(run.folder.path.parent, Path(run.source).expanduser()) or run.folder.path].append(run)
    ordered: list[Run] = []
    for members in sweeps.values():
        rounds = defaultdict(list)
        for run in members:
            rounds[str(run.config.get("repeat"))].append(run)
        fullest = max(rounds.values(), key=len)
        ordered += [*(sorted(fullest, key=place) if fullest[1:] else fullest), *members]
    return list(dict.fromkeys(group_of[run.name] for run in ordered))
