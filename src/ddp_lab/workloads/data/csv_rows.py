"""Rows of a CSV or TSV file. The header is the line that names the wanted columns.

The csv module parses it, since pandas and pyarrow read a cell too many, or an unclosed quote, as other data in silence.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.rows import Layout, Row, fold, has_layout, missing_columns
from ddp_lab.workloads.data.text import read_text

_HEADER_SEARCH_LINES = 100
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_QUOTING_FIX = "Put cells with a separator, line break or quote in double quotes, and double the inner ones."


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    wanted: list[int]  # Positions of the wanted columns.

    @property
    def width(self) -> int:
        """The number of columns, without the nameless ones that spreadsheets pad a line with."""
        return max(position for position, name in enumerate(self.names, 1) if name)


def read_csv(path: Path, layouts: Sequence[Layout]) -> list[Row]:
    text = read_text(path)
    # Not splitlines(), which also breaks at U+2028 and form feeds.
    lines = [f"{line}\n" for line in text.split("\n")]
    with _cells_up_to(len(text) + 1):
        header = _find_header(path, lines, layouts)
        if header is None:
            return []
        _check_titles(path, lines, header)
        records = list(_records(path, lines, header))
    _check_widths(path, records, header)
    return [Row(dict(zip(header.names, cells, strict=False)), f"{path}:{line}") for line, cells in records]


@contextmanager
def _cells_up_to(length: int) -> Iterator[None]:
    previous = csv.field_size_limit(max(length, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _find_header(path: Path, lines: list[str], layouts: Sequence[Layout]) -> _Header | None:
    """None for a file with nothing in it."""
    hint = _SEPARATOR_HINT.fullmatch(lines[0])
    delimiters = hint[1] if hint else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    # Each line gets a fresh reader, so that a stray quote in a title cannot swallow the header.
    candidates = [
        (index + 1, delimiter, [name.strip() for name in next(_lenient(lines[index : index + 5], delimiter))])
        for index in range(1 if hint else 0, min(len(lines), _HEADER_SEARCH_LINES))
        for delimiter in delimiters
        if lines[index].strip(f"{delimiters} \n")
    ]
    if not candidates and not any(line.strip(f"{delimiters} \n") for line in lines[1:]):
        return None
    for layout in layouts:
        for line, delimiter, names in candidates:
            if has_layout(names, layout):
                wanted = [i for i, name in enumerate(names) if any(has_layout([name], (c,)) for c in layout)]
                for position in wanted:
                    if names.count(names[position]) > 1:
                        raise InvalidInput(
                            f"{path}:{line}: the header has {names[position]!r} twice. Rename one of them."
                        )
                return _Header(line, names, delimiter, wanted)
    line, _, names = max(candidates, key=lambda c: _likeness(c[2], layouts), default=(1, "", []))
    raise missing_columns(f"{path}:{line}", filter(None, names), layouts)


def _likeness(names: list[str], layouts: Sequence[Layout]) -> tuple[int, bool]:
    """How much a line is like a header: it has some wanted columns, or else several short cells."""
    wanted = sum(has_layout(names, (column,)) for layout in layouts for column in layout)
    return wanted, sum(map(bool, names)) > 1 and all(len(name) <= 30 for name in names)


def _lenient(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def _check_titles(path: Path, lines: list[str], header: _Header) -> None:
    """Sorting a sheet can move its header down, and the rows above it must not pass for titles."""
    above = list(_lenient(lines[: header.line - 1], header.delimiter))
    last = above[-1] if above else []
    if len(last) == len(header.names) and header.width > 1 and all(last[i].strip() for i in header.wanted):
        if len(header.wanted) == 1 and not any(cell.strip() for cell in last[1:]):
            return
        raise InvalidInput(
            f"{path}:{header.line - 1}: this looks like a row of data, but the header comes after it. "
            "Move the header to the top or, if this is a title, put an empty line under it."
        )


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and cells, without empty records and copies of the header."""
    reader = csv.reader(
        lines[header.line - 1 :],
        delimiter=header.delimiter,
        skipinitialspace=header.delimiter != " ",
        strict=True,
    )
    folded = [fold(name) for name in header.names]
    line = header.line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and [fold(cell) for cell in cells] != folded:
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise InvalidInput(
            f"{path}:{line}: a quoted cell in this row is not closed properly ({error}). {_QUOTING_FIX}"
        ) from None


def _check_widths(path: Path, records: list[tuple[int, list[str]]], header: _Header) -> None:
    """A row with a cell too many or too few has its values under the wrong names."""
    width = header.width
    # A surplus empty cell may be padding, or an empty last column that an unquoted separator pushed out.
    surplus_is_padding = width - 1 in header.wanted or len({len(cells) for _, cells in records}) == 1
    for line, cells in records:
        spills = any(cell.strip() for cell in cells[width:])
        if spills or len(cells) < width or (len(cells) > len(header.names) and not surplus_is_padding):
            raise InvalidInput(
                f"{path}:{line}: the header on line {header.line} has {width} columns separated by "
                f"{header.delimiter!r}, but this row has {len(cells)}. Give it one cell for each column, "
                f"or remove it. {_QUOTING_FIX}"
            )
