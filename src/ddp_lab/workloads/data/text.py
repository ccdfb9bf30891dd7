"""Text files, whichever program saved them."""

import codecs
import re
from pathlib import Path

from ddp_lab.core.errors import InvalidInput

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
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
        line = text.count("\n", 0, control.start()) + 1
        raise InvalidInput(
            f"{path}:{line}: found the control character 0x{ord(control[0]):02x}, so the file is binary "
            "or damaged. Save it as UTF-8 text."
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
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = unix_newlines(data[: error.start].decode(encoding)).count("\n") + 1
        cause = "binary or damaged" if b"\0" in data else "in a legacy encoding such as Windows-1252"
        raise InvalidInput(
            f"{path}:{line}: byte 0x{data[error.start]:02x} is not valid {encoding.upper()}, so the file is "
            f"probably {cause}. Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in its ASCII characters, whose zero bytes all lie on the same side.
    sample = data[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) / 20, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
