"""Text files, whichever program saved them."""

import json
import re
from pathlib import Path

from ddp_lab.core.errors import InvalidInput

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or export the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV UTF-8",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet",
}
_END_OF_FILE = "\x1a"  # Windows' `copy a+b` appends it.
_CONTROL = re.compile(r"[\x00-\x06]")


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark and with LF line ends.

    Legacy encodings are refused: the same byte is another letter in each, so a guess could corrupt the text.
    """
    data = read_bytes(path)
    for signature, advice in _SIGNATURES.items():
        if data.startswith(signature):
            raise InvalidInput(f"{path} is not a text file: it is {advice}.")
    text = unix_newlines(_decode(data, path)).lstrip("\ufeff").removesuffix(_END_OF_FILE)
    if control := _CONTROL.search(text):
        raise InvalidInput(
            f"{path}:{_last_line(text[: control.start()])}: found the control character 0x{ord(control[0]):02x}, "
            "so the file is binary or damaged. Save it as UTF-8 text."
        )
    return text


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidInput(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InvalidInput(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, path: Path) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, of any text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        cause = "binary or damaged" if b"\0" in data else "in a legacy encoding such as Windows-1252"
        raise InvalidInput(
            f"{path}:{_last_line(before)}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}, so the file is probably {cause}. Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from None


def _last_line(text: str) -> int:
    return unix_newlines(text).count("\n") + 1
