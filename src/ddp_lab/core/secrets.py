"""Keeps tokens and passwords out of run folders.

A secret in the config is replaced by `<secret NAME>` before anything is written. The ranks get the
value through their environment, and put it back after they have read job.json.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from ddp_lab.core.secret_patterns import (
    Span,
    hides_number,
    is_blank,
    is_flag,
    is_secret_flag,
    is_secret_name,
    is_setting,
    secrets_in_argument,
    secrets_in_text,
    takes_several,
)

__all__ = ["CARRIER", "Secrets", "is_secret_name", "placeholders_in"]

CARRIER = "DDP_LAB_SECRET_"
_PLACEHOLDER = re.compile(r"<secret (\w+)>")
# A shorter value would match ordinary words, so it is hidden only where its name stands beside it.
_MIN_SEARCHED_LENGTH = 8
# The lab reads these keys' values back, and they are its own words even if someone's password is one too.
_LAB_WORDS = re.compile(
    r"_name_|_target_|name|refusal|launcher|backend|runtime|device|parameters|autocast|comm_hook|\w*dtype|log_level\w*"
)


def placeholders_in(data: Any) -> list[str]:
    """The names of the secrets that were hidden in nested config data."""
    return sorted(set(_PLACEHOLDER.findall(repr(data))))


class Secrets:
    """The secrets of one job: those in its environment, and those that `hide` meets."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._values: dict[str, str] = {}
        self._searched: dict[str, str] = {}  # each way to write a value, and its name
        self._used: set[str] = set()
        own = {name: value for name, value in environ.items() if _is_secret_variable(name, value)}
        carried = {name.removeprefix(CARRIER): value for name, value in environ.items() if name.startswith(CARRIER)}
        for name, value in (own | carried).items():
            self._learn(name, value)

    def hide(self, data: Any) -> Any:
        """A copy of nested config data with placeholders for its secrets, from which `reveal` restores it."""
        self._hide(data, "")  # learns them, so that each is also found where it stands without its name
        return self._hide(data, "")

    def reveal(self, data: Any) -> Any:
        return _map_text(data, lambda text, _: _PLACEHOLDER.sub(lambda m: self._values.get(m[1], m[0]), text))

    def carriers(self) -> dict[str, str]:
        """The variables that take the hidden values to the ranks."""
        return {CARRIER + name: self._values[name] for name in self._used}

    def scrub(self, text: str, key: str = "") -> str:
        """Free text, such as a log, without the known secrets and without what looks like one."""
        return _replace(text, [*self._known_in(text, key), *secrets_in_text(text)], lambda name, _: _stem(name))

    def scrub_values(self, data: Any) -> Any:
        """Nested results with each text scrubbed. Keys and numbers stay as they are."""
        return _map_text(data, self.scrub)

    def _hide(self, data: Any, name: str, is_secret: bool = False) -> Any:
        if isinstance(data, Mapping):
            return {key: self._hide(value, str(key), is_secret_name(str(key))) for key, value in data.items()}
        if isinstance(data, list | tuple):
            # In a command line, the name of a value is the flag before it.
            return [
                self._hide(item, flag, True) if _is_value_of(flag, item) else self._hide(item, name, is_secret)
                for flag, item in _with_flags(data)
            ]
        if type(data) is int and is_secret and hides_number(name, str(data)) and not is_setting(name, str(data)):
            data = str(data)
        if not isinstance(data, str):
            return data
        spans = [Span(0, len(data), name)] if is_secret and not (is_blank(data) or is_setting(name, data)) else []
        return _replace(data, [*spans, *secrets_in_argument(data), *self._known_in(data, name)], self._register)

    def _known_in(self, text: str, key: str) -> Iterator[Span]:
        if key == "import_paths" or (_LAB_WORDS.fullmatch(key) and re.fullmatch(r"[\w.]+", text)):
            return
        for value, name in list(self._searched.items()):
            if value in text:
                pattern = rf"(?<![\d.]){value}(?!\.?\d)" if value.isdecimal() else re.escape(value)
                yield from (Span(*found.span(), name) for found in re.finditer(pattern, text))

    def _register(self, name: str, value: str) -> str:
        stem = key = _stem(name)
        number = 1
        while self._values.get(key, value) != value:
            number += 1
            key = f"{stem}_{number}"
        self._learn(key, value)
        self._used.add(key)
        return key

    def _learn(self, name: str, value: str) -> None:
        self._values[name] = value
        for spelling in _spellings(value):
            if len(spelling) >= _MIN_SEARCHED_LENGTH:
                self._searched.setdefault(spelling, name)


def _is_secret_variable(name: str, value: str) -> bool:
    """A key in base64 may begin with a slash too, so only a path that exists is taken for one."""
    if name == "PWD" or name.startswith(CARRIER) or not re.fullmatch(r"\w+", name) or not is_secret_name(name):
        return False
    return not is_blank(value) and not (value.startswith("/") and os.path.exists(value))


def _with_flags(words: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each word after the one before it, or after the flag whose several values it is one of."""
    before = ""
    for word in words:
        yield before, word
        if is_flag(str(word)) or not takes_several(before):
            before = word if isinstance(word, str) else ""


def _is_value_of(flag: str, item: object) -> bool:
    return is_secret_flag(flag) and not is_flag(str(item))


def _spellings(value: str) -> list[str]:
    """As a program may print it: escaped, unescaped, or only the password of a login or a line of a key."""
    unescaped = re.sub(r"""\\(.)""", r"\1", value.replace("""'"'"'""", "'").replace("'\\''", "'"))
    whole = [value, unescaped, unquote(value), quote(value, safe="", errors="replace")]
    parts = [] if "://" in value else [value.partition(":")[2], unquote(value.partition(":")[2])]
    return [
        *whole,
        json.dumps(value)[1:-1],
        repr(value)[1:-1],
        *parts,
        *value.splitlines(),
        re.split("[;,&]", value)[0],
    ]


def _stem(name: str) -> str:
    return re.sub(r"\W+", "_", name.rpartition(".")[2], flags=re.ASCII).strip("_") or "credential"


def _replace(text: str, spans: Iterable[Span], key_of: Callable[[str, str], str]) -> str:
    """In one pass, so that a placeholder never stands inside another. Spans that overlap become one."""
    hidden = [found.span() for found in _PLACEHOLDER.finditer(text)]
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if any(start < span.end and span.start < end for start, end in hidden):
            continue
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    pieces, position = [], 0
    for start, end, name in merged:
        pieces += [text[position:start], f"<secret {key_of(name, text[start:end])}>"]
        position = end
    return "".join(pieces) + text[position:]


def _map_text(data: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """`change` gets each text, and the key that it stands under."""
    if isinstance(data, Mapping):
        return {name: _map_text(value, change, str(name)) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_map_text(item, change, key) for item in data]
    return change(data, key) if isinstance(data, str) else data
