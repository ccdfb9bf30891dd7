"""Which rows to keep: those that a column, or a separate file of verdicts, accepts."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.rows import Column, Layout, Row, has_layout, is_blank, missing_columns
from ddp_lab.workloads.data.sources import local_file
from ddp_lab.workloads.data.tables import read_file, table_of

_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0", "correct"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0", "incorrect", "wrong"), False),
}
_INDEX = Column("index", "workload.filter_key")


@dataclass(frozen=True)
class Filter:
    column: str  # of the verdicts
    file: str | None = None  # None: the column is the data's own
    key: str | None = None  # the column that pairs the file's rows with the data's

    def judge(self, rows: Sequence[Row], identity: Layout) -> list[bool | None]:
        """Each row's verdict, and None where there is none. The `identity` columns can stand in for a key."""
        column = Column(self.column, "workload.filter_column")
        if self.file is not None:
            verdicts = self._from_file(self.file, rows, column, identity)
        elif any(has_layout(row.cells, (column,)) for row in rows):
            verdicts = [_verdict(row, column) for row in rows]
        else:
            raise missing_columns(rows[0].where, rows[0].cells, [(column,)])
        if not any(verdicts):
            setting = f"workload.filter_file={self.file}" if self.file else f"{column.setting}={self.column}"
            raise InvalidInput(
                f"{setting} keeps none of the {len(rows)} rows: it rejects {verdicts.count(False)} and has no verdict "
                f"on {verdicts.count(None)}. Check that the verdicts belong to this data, or remove the filter."
            )
        return verdicts

    def _from_file(self, file: str, rows: Sequence[Row], column: Column, identity: Layout) -> list[bool | None]:
        keys = [(Column(self.key, _INDEX.setting),)] if self.key else [(_INDEX,), identity]
        layouts = [(*key, column) for key in keys]
        path = local_file(file, "workload.filter_file")
        table = table_of(read_file(path, layouts), layouts, file, "workload.filter_file")
        key = table.layout[:-1]
        by_position = key == (_INDEX,) and not has_layout(rows[0].cells, key)

        found: dict[tuple[str, ...], tuple[bool, str]] = {}
        for row in table.rows:
            if (verdict := _verdict(row, column)) is None:
                continue
            name = (_position(row, len(rows)),) if by_position else tuple(map(row.text, key))
            earlier, where = found.setdefault(name, (verdict, row.where))
            if earlier != verdict:
                raise InvalidInput(f"{row.where}: this verdict contradicts that of {where}. Remove one of them.")
        names = [(str(index),) if by_position else tuple(map(row.text, key)) for index, row in enumerate(rows)]
        return [found[name][0] if name in found else None for name in names]


def _verdict(row: Row, column: Column) -> bool | None:
    if not has_layout(row.cells, (column,)) or is_blank(row.value(column)):
        return None
    word = row.text(column)
    if word.casefold() not in _WORDS:
        raise InvalidInput(
            f"{row.where}: column {column.name!r} holds {word!r}, which is no verdict. "
            "Use true or false, yes or no, or 1 or 0."
        )
    return _WORDS[word.casefold()]


def _position(row: Row, count: int) -> str:
    """An index out of range shows that the file counts from 1, or belongs to other data."""
    text = row.text(_INDEX)
    digits = text.removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 18 or int(digits) >= count:
        raise InvalidInput(
            f"{row.where}: index {text} is none of the data's {count} rows. Count them from 0 to {count - 1}, "
            f"or set {_INDEX.setting} to a column that both have."
        )
    return str(int(digits))
