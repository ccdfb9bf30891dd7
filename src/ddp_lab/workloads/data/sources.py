"""What `workload.dataset` names: a file, a folder or a data set on the hub."""

import os
import re
from pathlib import Path

from ddp_lab.core.errors import InvalidInput, NotFound, suggest

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")
# Hub names have dots too (org/data-v1.5), so only a familiar suffix makes a name a file.
_OTHER_SUFFIXES = (".arrow", ".gz", ".ods", ".pq", ".txt", ".xls", ".xlsx", ".xml", ".yaml", ".zip", ".zst")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def check_source(source: str) -> None:
    """Refuse a local path that is missing or of an unknown format. Reads no data and asks no server."""
    local_path(source)


def local_path(source: str) -> Path | None:
    """The file or folder that `source` names, or None for a name on the hub."""
    setting = f"workload.dataset={source}"
    if not source.strip() or "://" in source:
        raise InvalidInput(
            f"{setting} is not a data set. Give a local file or folder, or a hub name such as openai/gsm8k."
        )
    path = Path(os.path.expanduser(source))
    suffix = path.suffix.lower()
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        if suffix not in SUFFIXES:
            raise InvalidInput(
                f"{setting} has an unknown format. Save, unpack or rename it as one of: {', '.join(SUFFIXES)}."
            )
        return path
    if _HUB_NAME.fullmatch(source) and suffix not in SUFFIXES + _OTHER_SUFFIXES:
        return None
    raise NotFound(f"{setting} does not exist (looked for {os.path.abspath(path)}). {_way_out(path)}")


def local_file(source: str, key: str) -> Path:
    """The data file that the config `key` names."""
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise NotFound(f"{key}={source} does not exist (looked for {os.path.abspath(path)}). {_way_out(path)}")
    if os.path.isdir(path) or path.suffix.lower() not in SUFFIXES:
        raise InvalidInput(f"{key}={source} is no data file. Give one that ends in one of: {', '.join(SUFFIXES)}.")
    return path


def _way_out(missing: Path) -> str:
    try:
        neighbours = [path.name for path in missing.parent.iterdir() if path.suffix.lower() in SUFFIXES]
    except OSError as error:
        return f"Check its folder: {error.strerror}."
    return suggest(missing.name, neighbours) if 0 < len(neighbours) <= 20 else "Check the path."
