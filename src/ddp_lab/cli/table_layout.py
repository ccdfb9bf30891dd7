"""Fits a table into a width without losing a character: first headings wrap, then text, and then the table splits."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells

_GAP = "  "
_NARROWEST_TEXT = 24  # below this, a second table reads better than more wrapping
_WORD = re.compile(r"[^ _=,/]*[ _=,/]?")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    is_numeric: bool


def lay_out(columns: Sequence[Column], width: int) -> list[str]:
    """The lines. Where the table splits, each part repeats the first column."""
    if widths := _widths(columns, width):
        return list(_lines(columns, widths))
    first, *rest = columns
    count = max((count for count in range(2, len(rest)) if _widths([first, *rest[:count]], width)), default=1)
    if len(rest) <= count:  # only cutting words can help
        return list(_lines(columns, [max(2, (width - len(_GAP)) // len(columns))] * len(columns)))
    return [*lay_out([first, *rest[:count]], width), "", *lay_out([first, *rest[count:]], width)]


def _widths(columns: Sequence[Column], width: int) -> list[int] | None:
    """None if they cannot fit."""
    cells = [max(map(_widest, column.cells), default=0) for column in columns]
    widths = [max(own, _widest(column.heading)) for own, column in zip(cells, columns, strict=True)]
    words = [max(map(_widest, _WORD.findall(column.heading))) for column in columns]
    texts = [
        own if column.is_numeric else min(own, _NARROWEST_TEXT) for own, column in zip(cells, columns, strict=True)
    ]
    excess = sum(widths) + len(_GAP) * (len(columns) - 1) - width
    for floors in (list(map(max, cells, words)), list(map(max, texts, words))):
        while excess > 0 and max(spare := list(map(operator.sub, widths, floors))) > 0:
            widths[spare.index(max(spare))] -= 1
            excess -= 1
    return widths if excess <= 0 else None


def _lines(columns: Sequence[Column], widths: Sequence[int]) -> Iterator[str]:
    def padded(text: str, column: Column, width: int) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if column.is_numeric else text + padding

    for number, row in enumerate(zip(*([column.heading, *column.cells] for column in columns), strict=True)):
        for line in itertools.zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            yield _GAP.join(map(padded, line, columns, widths)).rstrip()
        if number == 0:
            yield "─" * (sum(widths) + len(_GAP) * (len(widths) - 1))


def _wrapped(text: str, width: int) -> list[str]:
    lines = []
    for paragraph in text.split("\n"):
        lines.append("")
        for word in [paragraph] if cell_len(paragraph) <= width else _WORD.findall(paragraph):
            if lines[-1] and cell_len(lines[-1] + word.rstrip()) > width:
                lines.append("")
            lines[-1] += word
            if cell_len(lines[-1].rstrip()) > width:
                lines[-1:] = chop_cells(lines[-1], width)
    return [line.rstrip() for line in lines]


def _widest(text: str) -> int:
    return max(map(cell_len, text.split("\n")))
