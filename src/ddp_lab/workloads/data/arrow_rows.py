"""Rows of a Parquet file, or of any Arrow table."""

from pathlib import Path
from typing import Any

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.rows import Row
from ddp_lab.workloads.data.text import read_bytes


def read_parquet(path: Path) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    if not read_bytes(path, limit=1):
        return []
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InvalidInput(
            f"{path} is not a readable Parquet file ({str(error).strip()}). "
            "Copy or export it again, or give it the suffix of its real format."
        ) from None
    return arrow_rows(table, str(path))


def arrow_rows(table: Any, origin: str) -> list[Row]:
    import pyarrow

    for position, field in enumerate(table.schema):
        if table.column_names.count(field.name) > 1:
            raise InvalidInput(f"{origin} has the column {field.name!r} twice. Rename one of them.")
        if pyarrow.types.is_float32(field.type):
            # Widened directly, 0.1 would become 0.10000000149011612.
            widened = table.column(position).cast(pyarrow.string()).cast(pyarrow.float64())
            table = table.set_column(position, field.name, widened)
    return [Row(cells, f"{origin}, row {number}") for number, cells in enumerate(table.to_pylist(), 1)]
