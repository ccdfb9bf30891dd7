"""Takes a folder for a new run or sweep, so that no two ever share one."""

import itertools
from pathlib import Path

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.folder import JOB_FILE, SWEEP_FILE

_MARKS = (JOB_FILE, SWEEP_FILE, "result.json", ".hydra")


def claim(wanted: Path, mark: str, *, key: str, may_rename: bool = False) -> Path:
    """Create `mark` in `wanted`. If results are there, use `wanted-2` and so on, or refuse.

    `key` is the config key that chose the folder.
    """
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        try:
            if _take(path, mark):
                return path
        except OSError as error:
            raise InvalidInput(
                f"Cannot write to {path}: {error.strerror}. Choose another output_root or {key}."
            ) from None
        if not may_rename:
            break
    raise InvalidInput(f"{key}={wanted} already holds results. Choose another folder, or move them away.")


def _take(path: Path, mark: str) -> bool:
    path.mkdir(parents=True, exist_ok=True)
    if any((path / name).exists() for name in _MARKS):
        return False
    try:
        (path / mark).touch(exist_ok=False)  # atomic: of two that race, one wins
    except FileExistsError:
        return False
    return True
