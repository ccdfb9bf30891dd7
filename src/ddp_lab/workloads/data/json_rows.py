"""Rows of a JSON or JSONL file. People mix up the two suffixes, so the content decides.

The json module parses it, since pandas and pyarrow turn the answer 1.50 into 1.5, and name no line in an error.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.rows import REPEATED, Layout, Row, has_layout, listed
from ddp_lab.workloads.data.text import read_text

_GAP = re.compile(r"[\s\ufeff]*")  # Joined files have byte order marks in the middle.


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        result[key] = REPEATED if key in result else value
    return result


# Numbers stay text, so that 1.50 is not learned as 1.5. NaN is how Python writes an empty cell.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,
    object_pairs_hook=_object,
)


def read_json(path: Path, layouts: Sequence[Layout]) -> list[Row]:
    values = list(_values(read_text(path), path))
    items = _only_list(values[0][1], path, layouts) if len(values) == 1 else None
    if items is None:
        return [_row(value, f"{path}:{line}") for line, value in values]
    return [_row(item, f"{path}, row {number}") for number, item in enumerate(items, 1)]


def parse_json_cell(text: str, subject: str) -> object:
    """The JSON that a cell holds as text. An error begins with `subject`."""
    try:
        # Unlike a file's lines, a cell may have line breaks typed into its strings.
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_object, strict=False)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{subject} {_explain(error)}") from None


def _values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Each top-level value, with the line where it starts."""
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A cut-off line is noticed only on the next one.
            subject = "this line" if error.lineno == line else f"the value that starts on line {line}"
            raise InvalidInput(f"{path}:{error.lineno}: {subject} {_explain(error)}") from None
        except RecursionError as error:
            raise InvalidInput(f"{path}:{line}: the value that starts here {_explain(error)}") from None
        yield line, value


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Look for a "
            "cut-off line, a missing or extra comma, a comment, or quotes other than straight double ones."
        )
    return "is nested too deeply. Flatten it."


def _only_list(value: object, path: Path, layouts: Sequence[Layout]) -> list[object] | None:
    """The rows that a file's single value is or wraps, or None if it is one row itself."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or any(has_layout(value, layout) for layout in layouts):
        return None
    if repeated := [key for key, item in value.items() if item is REPEATED]:
        raise InvalidInput(f"{path}: the key {repeated[0]!r} is given twice. Remove one of them.")
    lists = {
        key: items
        for key, items in value.items()
        if isinstance(items, list) and any(isinstance(item, dict) for item in items)
    }
    if len(lists) > 1:
        raise InvalidInput(
            f"{path} holds several lists of objects: {listed(lists)}. Save the one to use in its own file."
        )
    return next(iter(lists.values()), None)


def _row(value: object, where: str) -> Row:
    if value is None:
        return Row({}, where)
    if not isinstance(value, dict):
        kind = "a list" if isinstance(value, list) else "a single value"
        raise InvalidInput(f'{where}: this row is {kind}. Write each as an object: {{"column": "value"}}.')
    return Row(value, where)
