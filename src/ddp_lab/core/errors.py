"""The errors that are the user's to fix. They are shown as one message, never as a traceback."""

import difflib
from collections.abc import Iterable


class InvalidInput(Exception):
    """A setting or a file is wrong. The message names it and says what to do instead."""


class Unsupported(Exception):
    """The job is sound, but this machine or this build of torch cannot run it."""


class NotFound(InvalidInput):
    """A file that a setting names is not on this machine."""


class ConfigError(InvalidInput):
    """The config does not compose: an unknown key or option, or a value of the wrong type."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """One sentence that leads from a mistyped `word` to the `known` ones."""
    options = sorted(known)
    close = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {prefix}{close[0]}?"
    return f"Use one of: {', '.join(options)}." if options else "Remove it."
