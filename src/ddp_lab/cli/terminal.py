"""Lines and tables on the terminal. Users' text is always wrapped in Text, so that rich reads no markup in it."""

import atexit
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from ddp_lab.cli.table_layout import Column, lay_out
from ddp_lab.core.phrases import number

COLOURS = {"passed": "green", "failed": "red", "error": "red"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # a terminal would act on them


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # nobody reads on, but the job's results are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:  # as on a full disk. What is left in the buffer would fail the exit too.
            self.quiet = True
            atexit.register(self.on_broken_pipe)


class Terminal:
    def __init__(self, stderr: bool = False) -> None:
        # Open MPI gives each rank a pseudo-terminal, also when its own output goes to a batch job's log.
        is_relayed = "OMPI_COMM_WORLD_RANK" in os.environ
        self.console = _Console(highlight=False, stderr=stderr, force_terminal=False if is_relayed else None)
        if not self.console.is_terminal and not os.environ.get("COLUMNS", "").isdecimal():
            self.console.width = 10_000  # a file or a pipe gets whole rows

    def table(self, columns: Sequence[str], rows: Sequence[dict[str, Any]], numeric: Sequence[str]) -> None:
        cells = [Column(_text(name), [_text(row[name]) for row in rows], name in numeric) for name in columns]
        text = Text("\n".join(lay_out(cells, self.console.width)))
        if "status" in columns and self.console.is_terminal:
            for word, colour in COLOURS.items():
                text.highlight_regex(rf"\b{word}\b", colour)
        self.print(text)

    def records(self, title: str, rows: Sequence[dict[str, Any]]) -> None:
        """A table whose columns are the rows' keys."""
        columns = list(dict.fromkeys(name for row in rows for name in row))
        numeric = [name for name in columns if not any(isinstance(row.get(name), str) for row in rows)]
        if columns:
            self.line(title, "bold")
            self.table(columns, [dict.fromkeys(columns) | row for row in rows], numeric)

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Names and values, in two columns where there is room."""
        half = (len(pairs) + 1) // 2
        columns = [pairs[:half], pairs[half:]]
        widths = [max((len(name) + len(value) + 2 for name, value in column), default=0) for column in columns]
        if sum(widths) + 8 > self.console.width:
            columns, widths = [pairs], [max(widths)]
        for row in range(len(columns[0])):
            line = Text()
            for column, width in zip(columns, widths, strict=True):
                if row < len(column):
                    name, value = column[row]
                    line.append(f"{'      ' if line else '  '}{name}", "dim").append(value.rjust(width - len(name)))
            self.print(line)

    def line(self, text: str, style: str = "") -> None:
        self.print(Text(text, style))

    def print(self, text: Text) -> None:
        text.plain = _CONTROLS.sub("\ufffd", text.plain)  # of the same length, so the styles stay in place
        self.console.print(text, soft_wrap=True)


def _text(value: Any) -> str:
    return (
        _CONTROLS.sub("\ufffd", value).expandtabs()
        if isinstance(value, str)
        else "-"
        if value is None
        else number(value)
    )


def short_path(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))
