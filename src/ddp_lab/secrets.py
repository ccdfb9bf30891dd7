"""Keeps tokens and passwords out of run folders.

A secret in the config is replaced by `<secret NAME>` before anything is written. The ranks get the
value through their environment, and put it back after they have read job.json.
"""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

CARRIER = "DDP_LAB_SECRET_"
_PLACEHOLDER = re.compile(r"<secret (\w+)>")
# Whole words only, so that TOKENIZERS_PARALLELISM, max_tokens and token_level are no secrets.
_SECRET_NAME = re.compile(
    r"(^|[_.-])(token|secret|passw(or)?d|passphrase|credentials?|(api|access|private|wandb)[_-]?key)$"
    r"|(?-i:_(KEY|PASS|PAT|AUTH)$|PASSWORD|(^|_)(TOKEN|SECRET|CREDENTIALS?)_)",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(r"(eos|bos|pad|unk|sep|cls|mask|image|special)[_-]token", re.I)
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s@]+(?=@)")  # a hub token; a URL's login
_ASSIGNMENT = re.compile(  # within a line of shell
    r"""(?<=[\s;])(?P<name>[A-Z_][A-Z\d_]*)=(?:(?P<quote>['"])(?P<quoted>.*?)(?P=quote)|(?P<bare>[^\s;]+))"""
)
# A shorter value would match ordinary words, so it is hidden only where its name stands beside it.
_MIN_SEARCHED_LENGTH = 8


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY.search(name)


def placeholders_in(data: Any) -> list[str]:
    """The names of the secrets that were hidden in nested config data."""
    return sorted(set(_PLACEHOLDER.findall(repr(data))))


class Secrets:
    """The secrets of one job: those in its environment, and those that `hide` meets."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._values = {
            name.removeprefix(CARRIER): value
            for name, value in environ.items()
            if re.fullmatch(r"\w+", name) and is_secret_name(name) and not value.startswith("/") and value
        }
        self._values.update({k.removeprefix(CARRIER): v for k, v in environ.items() if k.startswith(CARRIER)})
        self._used: set[str] = set()

    def hide(self, data: Any) -> Any:
        """A copy of nested config data with placeholders for its secrets."""
        self._learn(data)
        return self._hide(data, "")

    def reveal(self, data: Any) -> Any:
        return _map_text(data, lambda text: _PLACEHOLDER.sub(lambda m: self._values.get(m[1], m[0]), text))

    def carriers(self) -> dict[str, str]:
        """The variables that take the hidden values to the ranks."""
        return {CARRIER + name: self._values[name] for name in self._used}

    def scrub(self, text: str) -> str:
        """Free text, such as a log, without the known secrets and without what looks like one."""
        for name, value in self._values.items():
            if len(value) >= _MIN_SEARCHED_LENGTH and value in text:
                text = text.replace(value, self._placeholder(name, value))
        return _SECRET_VALUE.sub(lambda match: self._placeholder("credential", match[0]), text)

    def _learn(self, data: Any) -> None:
        """Note named secrets first, so that they are also found where they stand without their name."""
        if isinstance(data, Mapping):
            for name, value in data.items():
                if isinstance(value, str):
                    self._hide(value, str(name))
                else:
                    self._learn(value)
        elif isinstance(data, list | tuple):
            self._hide(data, "")

    def _hide(self, data: Any, name: str) -> Any:
        if isinstance(data, Mapping):
            return {key: self._hide(value, str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            # In a command line, the name of a value is the flag before it.
            flags = [item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else "" for item in data]
            return [
                self._hide(item, "" if own else flag)
                for item, (flag, own) in zip(data, pairwise(["", *flags]), strict=True)
            ]
        if isinstance(data, int) and not isinstance(data, bool) and name.isupper() and is_secret_name(name):
            return self._placeholder(name, str(data))
        if not isinstance(data, str) or not data or _PLACEHOLDER.fullmatch(data) or data.startswith("${"):
            return data
        if is_secret_name(name):
            return self._placeholder(name, data)
        key, equals, value = data.partition("=")
        if equals and re.fullmatch(r"[\w.+-]+", key) and is_secret_name(key):
            return f"{key}={self._hide(value, key.rpartition('.')[2])}"
        return self.scrub(_ASSIGNMENT.sub(self._hide_assignment, data))

    def _hide_assignment(self, found: re.Match[str]) -> str:
        name, quote, value = found["name"], found["quote"] or "", found["quoted"] or found["bare"] or ""
        if not is_secret_name(name) or not value or value.startswith(("$", "`", "/", "<secret")):
            return found[0]
        return f"{name}={quote}{self._placeholder(name, value)}{quote}"

    def _placeholder(self, name: str, value: str) -> str:
        stem = key = re.sub(r"\W+", "_", name).strip("_")
        number = 1
        while self._values.setdefault(key, value) != value:
            number += 1
            key = f"{stem}_{number}"
        self._used.add(key)
        return f"<secret {key}>"


def _map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, Mapping):
        return {key: _map_text(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_map_text(item, change) for item in data]
    return change(data) if isinstance(data, str) else data
