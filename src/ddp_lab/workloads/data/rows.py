"""What every table reader gives back, and how a column is found in it."""

import datetime
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.text import unix_newlines

_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")  # NUL, and halves of surrogate pairs.

REPEATED = object()
"""Stands for the value of a JSON key that one object has twice. It is an error only if it is read."""


@dataclass(frozen=True)
class Column:
    name: str
    setting: str  # The config key that names it, for errors to point to.


Layout = tuple[Column, ...]
"""Columns that together make an example. Readers take several layouts, the preferred one first."""


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, object]
    where: str  # "file:line" or "file, row N"

    def value(self, column: Column) -> object:
        """The cell as stored. A column of exactly that name wins over one in another letter case."""
        if column.name in self.cells:
            return self.cells[column.name]
        names = [name for name in self.cells if fold(name) == fold(column.name)]
        if not names:
            raise missing_columns(self.where, self.cells, [(column,)])
        if len(names) > 1:
            raise InvalidInput(
                f"{self.where}: {column.setting}={column.name} fits the columns {listed(names)}. Rename all but one."
            )
        return self.cells[names[0]]

    def text(self, column: Column) -> str:
        """The cell as text, never empty."""
        return as_text(self.value(column), f"{self.where}: column {column.name!r}")


@dataclass(frozen=True)
class Table:
    rows: tuple[Row, ...]
    layout: Layout  # The first of the wanted layouts that the rows have.


def fold(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return " ".join(name.replace("\ufeff", "").replace("\u200b", "").split()).casefold()


def has_layout(names: Iterable[str], layout: Layout) -> bool:
    return {fold(column.name) for column in layout} <= {fold(name) for name in names}


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, subject: str) -> str:
    """One value as stripped text with LF line ends. An error begins with `subject`."""
    if is_blank(value):
        raise InvalidInput(f"{subject} is empty. Fill it in, or remove the row.")
    if value is REPEATED:
        raise InvalidInput(f"{subject} is given twice. Remove one of them.")
    match value:
        case str():
            if broken := _NOT_TEXT.search(value):
                raise InvalidInput(f"{subject} holds {broken[0]!r}, which is not text. Retype or remove it.")
            return unix_newlines(value).strip()
        case bytes():
            return as_text(value.decode(errors="surrogateescape"), subject)
        case bool():
            return str(value).lower()
        case int() | float():
            return str(value).removesuffix(".0")
        case Decimal():
            return f"{value:f}"
        case datetime.date() | datetime.time():
            return str(value)
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise InvalidInput(f"{subject} holds {kind}. It must be text or a number.")


def missing_columns(where: str, found: Iterable[str], layouts: Sequence[Layout]) -> InvalidInput:
    names = list(found)
    absent = [[column for column in layout if not has_layout(names, (column,))] for layout in layouts]
    # A layout that lacks all that another lacks, and more, is not what the user was aiming at.
    keys = [{column.setting for column in columns} for columns in absent]
    absent = [columns for columns, own in zip(absent, keys, strict=True) if not any(other < own for other in keys)]
    wanted = ", nor ".join(" or ".join(repr(column.name) for column in columns) for columns in absent)
    settings = ", or ".join(dict.fromkeys(" and ".join(column.setting for column in columns) for columns in absent))
    return InvalidInput(
        f"{where}: there is no column {wanted}. The columns found are: {listed(names) or 'none'}. "
        f"Name the columns in the data, or set {settings}."
    )


def listed(names: Iterable[str]) -> str:
    """Names for a message, cut short because a file without a header has whole cells in their place."""
    return ", ".join(repr(name if len(name) <= 40 else f"{name[:37]}...") for name in names)
