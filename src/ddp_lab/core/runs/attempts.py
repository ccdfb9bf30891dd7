"""The earlier attempts of a job: attempts/1/, attempts/2/ and so on, each a run folder's evidence.

The user's own command may restart its ranks, or run several jobs. While it runs, the first is in the run folder itself
and the later ones are in attempts/. When it has ended, the last one takes the first one's place.
"""

import itertools
import math
import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from ddp_lab.core.runs.files import read_json, to_json, write_atomically
from ddp_lab.core.runs.folder import WORLD_FILE, RunFolder
from ddp_lab.core.runs.records import World, restore

_FOLDER = "attempts"
_EVIDENCE = re.compile(
    r"\w[\w-]*_rank\d+\.\w+|log_\w+\.txt|journal|traces|(result|supervisor|contact|world)\.json|findings\.jsonl"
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
    _move_evidence(folder, attempt)
    for rank in attempt.ranks_with_steps():
        lines = [f"{to_json(line)}\n" for line in attempt.rank(rank).read_steps() if line["step"] < next_step]
        write_atomically(folder.rank(rank).path("metrics", "jsonl"), "".join(lines))
    for firing in attempt.path.glob("fault_rank*.json"):  # an injected fault that finds this strikes no more
        shutil.copy(firing, folder.path)
    return attempt


def claim_rank(run: RunFolder, world: World, rank: int, started_at: float) -> RunFolder:
    """The folder of the attempt that a process of the user's command belongs to. Ranks agree on it without a word.

    That is the first one with the same size and address, in which this rank's place is free, and of which no rank
    had ended when this process started.
    """
    for number in itertools.count(1):
        folder = run if number == 1 else RunFolder(run.path / _FOLDER / str(number))
        if number > 1:
            folder.path.parent.mkdir(exist_ok=True)  # not the run folder itself, if that is gone
            folder.path.mkdir(exist_ok=True)
        known = _found_or_join(folder, world)
        if known and (known.size, known.address) == (world.size, world.address) and _first_end(folder) > started_at:
            with suppress(FileExistsError):
                folder.rank(rank).path("claim", "txt").touch(exist_ok=False)
                return folder
    raise AssertionError("unreachable")


def of_command(run: RunFolder) -> list[RunFolder]:
    """All attempts, in the order in which they began."""
    others = earlier_attempts(run)
    is_first_on_top = not (others and others[0].path.name == "1")
    return [folder for folder in ([run, *others] if is_first_on_top else [*others, run]) if folder.read_world()]


def is_over(folder: RunFolder) -> bool:
    """Whether every rank that came has ended."""
    folder.refresh()
    return folder.count_exits() >= len(list(folder.path.glob("claim_rank*"))) > 0


def put_last_on_top(run: RunFolder) -> None:
    first, *later = of_command(run) or [run]
    if later and first == run:
        _move_evidence(run, RunFolder(run.path / _FOLDER / "1"))
        _move_evidence(later[-1], run)
        shutil.rmtree(later[-1].path)


def _found_or_join(folder: RunFolder, world: World) -> World | None:
    try:
        with (folder.path / WORLD_FILE).open("x", encoding="utf-8") as file:
            file.write(to_json(world))
        return world
    except FileExistsError:
        deadline = time.monotonic() + 1  # another rank may be writing it
        while (known := folder.read_world()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return known


def _first_end(folder: RunFolder) -> float:
    ends = filter(None, map(read_json, folder.path.glob("exit*_rank*.json")))
    return min((end["time"] for end in ends), default=math.inf)


def _move_evidence(source: RunFolder, target: RunFolder) -> None:
    target.path.mkdir(parents=True, exist_ok=True)
    for path in source.path.iterdir():
        if _EVIDENCE.fullmatch(path.name):
            path.rename(target.path / path.name)
