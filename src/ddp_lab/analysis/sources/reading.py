"""What one source says of one attempt of a job."""

from dataclasses import dataclass, field

from ddp_lab.core.runs.events import Crash
from ddp_lab.core.runs.evidence import RankEvidence
from ddp_lab.core.runs.records import Ending

MOST_RANKS = 2**17  # a larger number is no rank
UNNAMED = "unnamed"  # the group of a collective of which it is only known that a rank failed in it


@dataclass
class Reading:
    name: str  # for the user, as in "the dumps in logs/" or "slurm-4711.out, attempt 2"
    ranks: dict[int, RankEvidence] = field(default_factory=dict)  # only those of which it says something
    world_size: int | None = None  # None: it does not say
    ending: Ending | None = None  # None: the job runs on, for all that it shows
    time: float | None = None  # of its newest record, in Unix time
    notes: list[str] = field(default_factory=list)  # what could not be read, or was set aside
    citations: dict[int, str] = field(default_factory=dict)  # rank: the file, and line, that shows how it fared
    unplaced: list[Crash] = field(default_factory=list)
    unplaced_victims: list[Crash] = field(default_factory=list)  # a collective failed them
    remarks: list[str] = field(default_factory=list)  # cited lines that bear on the failure, and are no rank's
    hosts: list[str] = field(default_factory=list)  # that failed themselves
