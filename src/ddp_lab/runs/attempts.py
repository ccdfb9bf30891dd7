"""The failed attempts of a job that was restarted: attempts/1/, attempts/2/ and so on, each a run folder's evidence."""

import re
import shutil
from dataclasses import asdict, dataclass

from ddp_lab.runs.files import read_json, to_json, write_atomically
from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.records import restore

_FOLDER = "attempts"
_EVIDENCE = re.compile(
    r"\w[\w-]*_rank\d+\.\w+|log_\w+\.txt|journal|traces|(result|supervisor|contact)\.json|findings\.jsonl"
)


@dataclass(frozen=True)
class Beginning:
    """beginning_rank0.json: the attempt's first step began. Both times are by rank 0's clock."""

    time: float
    step: int
    saved_at: float | None = None  # when the checkpoint that it resumed was taken


def write_beginning(folder: RunFolder, beginning: Beginning) -> None:
    folder.rank(0).write_json("beginning", asdict(beginning))


def read_beginning(folder: RunFolder) -> Beginning | None:
    data = read_json(folder.rank(0).path("beginning", "json"))
    return restore(Beginning, data) if data else None


def earlier_attempts(folder: RunFolder) -> list[RunFolder]:
    numbered = (path for path in (folder.path / _FOLDER).glob("*") if path.name.isdecimal())
    return [RunFolder(path) for path in sorted(numbered, key=lambda path: int(path.name))]


def set_aside(folder: RunFolder, next_step: int) -> RunFolder:
    """Clears the folder for an attempt that begins at `next_step`. The steps before that stay in its metrics."""
    attempt = RunFolder(folder.path / _FOLDER / str(len(earlier_attempts(folder)) + 1))
    attempt.path.mkdir(parents=True)
    for path in folder.path.iterdir():
        if _EVIDENCE.fullmatch(path.name):
            path.rename(attempt.path / path.name)
    for rank in attempt.ranks_with_steps():
        lines = [f"{to_json(line)}\n" for line in attempt.rank(rank).read_steps() if line["step"] < next_step]
        write_atomically(folder.rank(rank).path("metrics", "jsonl"), "".join(lines))
    for firing in attempt.path.glob("fault_rank*.json"):  # an injected fault that finds this strikes no more
        shutil.copy(firing, folder.path)
    return attempt
