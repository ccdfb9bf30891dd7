"""Rows from any source, each knowing where it came from."""

from collections.abc import Sequence
from pathlib import Path

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data import hub
from ddp_lab.workloads.data.arrow_rows import read_parquet
from ddp_lab.workloads.data.csv_rows import read_csv
from ddp_lab.workloads.data.json_rows import read_json
from ddp_lab.workloads.data.rows import Layout, Row, Table, has_layout, is_blank, missing_columns
from ddp_lab.workloads.data.sources import CSV_SUFFIXES, JSON_SUFFIXES, local_path


def load_table(
    source: str,
    layouts: Sequence[Layout],
    *,
    config: str | None = None,
    split: str = "train",
    local_files_only: bool = False,
) -> Table:
    """The rows of a file, folder or hub data set that has the columns of one of `layouts`.

    Rows keep their order and all their columns. Only those with nothing in any cell are left out.
    """
    path = local_path(source)
    if path is None:
        rows = hub.read_dataset(source, config, split, offline=local_files_only)
    elif not path.is_dir():
        rows = read_file(path, layouts)
    elif files := hub.text_files(path, config, split):
        # `datasets` would guess the types, and turn 007 into 7 and NA into nothing.
        rows = [row for file in files for row in read_file(file, layouts)]
    else:
        rows = hub.read_dataset(str(path), config, split, offline=True)
    return table_of(rows, layouts, source, "workload.dataset")


def table_of(rows: Sequence[Row], layouts: Sequence[Layout], source: str, key: str) -> Table:
    """`source` and the config `key` that named it are for the errors."""
    rows = [row for row in rows if not all(map(is_blank, row.cells.values()))]
    if not rows:
        raise InvalidInput(f"{source} has no rows. Add some, or set {key} to other data.")
    names = dict.fromkeys(name for row in rows for name in row.cells)
    for layout in layouts:
        if has_layout(names, layout):
            return Table(tuple(rows), layout)
    raise missing_columns(rows[0].where, names, layouts)


def read_file(path: Path, layouts: Sequence[Layout]) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix in CSV_SUFFIXES:
        return read_csv(path, layouts)
    if suffix in JSON_SUFFIXES:
        return read_json(path, layouts)
    return read_parquet(path)
