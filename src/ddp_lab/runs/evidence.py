"""All that a run folder says about how its ranks fared. The job's config is no part of it."""

from dataclasses import dataclass, field
from typing import Any

from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.records import Crash, Ending, Exit, Report


@dataclass
class RankEvidence:
    rank: int
    env: dict[str, Any] = field(default_factory=dict)
    report: Report | None = None
    crash: Crash | None = None
    exit: Exit | None = None


@dataclass
class Evidence:
    ranks: list[RankEvidence]
    ending: Ending | None = None


def read_evidence(folder: RunFolder) -> Evidence:
    files = [folder.rank(rank) for rank in range(folder.read_job()["world_size"])]
    ranks = [RankEvidence(f.rank, f.read_env(), f.read(Report), f.read(Crash), f.read(Exit)) for f in files]
    return Evidence(ranks, folder.read_ending())
