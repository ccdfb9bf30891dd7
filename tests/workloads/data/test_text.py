from pathlib import Path

import pytest

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.text import read_text

TEXT = "name: café\nnote: 一二\u2028🙂\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    + [("", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")],
)
def test_encodings_and_line_ends_give_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "a.yaml"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\r\nb\rcafé\n".encode("cp1252"), r"a.txt:3: byte 0xe9 .* legacy encoding .* Save it as UTF-8"),
        ("a\nb".encode("utf-16")[:-1], r"a.txt:2: .* not valid UTF-16"),
        ("二 abc".encode("utf-16-le"), r"a.txt:1: .* binary"),
        (b"some text\nand more of it, then\0", r"a.txt:2: .* 0x00"),
        (bytes(range(256)), "binary"),
        (b"PK\x03\x04...", "Excel workbook"),
        (b"\xd0\xcf\x11\xe0...", "Office document"),
        (b"\x1f\x8b...", "gzip"),
        (b"PAR1\x15...", "Parquet"),
    ],
)
def test_what_is_not_unicode_text_is_refused(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InvalidInput, match=message):
        read_text(tmp_path / "a.txt")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InvalidInput, match="gone does not exist"):
        read_text(tmp_path / "gone")
    with pytest.raises(InvalidInput, match="is a folder"):
        read_text(tmp_path)


def test_unreadable_file(tmp_path, monkeypatch):
    def deny(*_):  # chmod would not stop root.
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(InvalidInput, match="cannot be read: Permission"):
        patch.setattr(Path, "open", deny)
        read_text(tmp_path / "a.txt")
