"""Users' text, made to stay text wherever it is shown."""

import re

# Control characters, lone surrogates, line separators and those that reorder a line.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore between two letters is no markup, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def for_spreadsheet(text: str) -> str:
    """An apostrophe keeps a cell from being run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text
