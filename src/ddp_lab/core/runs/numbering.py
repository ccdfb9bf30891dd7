"""A run's place in its sweep."""

import re
from contextlib import suppress

from ddp_lab.core.runs.folder import RunFolder


def job_number(folder: RunFolder) -> int | None:
    """From the folder's name, or from Hydra's record where hydra.sweep.subdir chose another name."""
    if found := re.fullmatch(r"(\d+)(-\d+)?", folder.path.name):
        return int(found[1])
    with suppress(OSError):
        if stated := re.search(rb"^    num: (\d+)$", (folder.path / ".hydra" / "hydra.yaml").read_bytes(), re.M):
            return int(stated[1])
    return None
