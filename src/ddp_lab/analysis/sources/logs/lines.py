"""Finds the few lines of a log that matter, and takes off what launchers have put before them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ddp_lab.core.errors import InvalidInput

MOST_BYTES, MOST_LINE_BYTES = 8 * 2**30, 64 * 2**20
# Splitting a gigabyte into lines would take minutes. So only lines with one of these are read, and some after them.
_NEEDLES = (
    b"most recent call",
    b'", line ',
    b"Fatal Python",
    b"terminate called",
    b"ProcessGroupNCCL",
    b"Aborting process",
    b"Assertion `",
    b" nranks ",
    b"OMP_NUM_THREADS",
    b"multiprocessing",
    b"death signal",
    b"srun: ",
    b"CANCELLED AT",
    b"kill event",
    b" exited ",
    b"NVRM: Xid",
    b"Killed process",
)
_FOLLOWING, _OPENING = 40, 400  # lines that are read after a needle, and at the start
# A log may be full of needles. When that many lines or bytes have been read, only its last blocks still are.
_MOST_READ_LINES, _MOST_READ_BYTES, _LAST_BLOCKS = 200_000, 64 * 2**20, 8
_HEAD_BYTES, _TAIL_BYTES = 6000, 2000  # what is kept of a long line
_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|[\0\ufeff]")
_OUTER = re.compile(
    r"(?:\[pod/(?P<pod>[^/\s]{1,253})/[^\]\s]{1,63}\] ?)?"  # kubectl logs --prefix
    r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,18}Z )?"  # --timestamps
    r"(?: {0,6}(?P<label>\d{1,6}):(?: |$))?"  # srun --label
)
# mpirun --tag-output marks each write, so a line may have several. Open MPI 5 adds a space.
_TAG = re.compile(r"\[[\w.@-]{1,80},(\d{1,6})\]<std(?:out|err)>:(?: (?=\S|  \S|    \S))?")
# torch marks an uncaught exception and its C++ messages. These may land in the midst of another rank's line.
_RANK = re.compile(r"\[rank(\d{1,6})\]:(?: |(?=\[[IWEF][\d ]))")
_TEE = re.compile(r"\[[A-Za-z_]{1,40}(\d{1,4})\]:")  # torchrun --tee


class Origin(NamedTuple):
    """Who wrote a line, as far as it says."""

    output: str  # the file, or the folder that torchrun keeps for its ranks
    pod: str = ""
    task: int | None = None  # of srun or mpirun: a rank, or a launcher of ranks
    local: int | None = None
    rank: int | None = None

    @property
    def node(self) -> "Origin":
        return Origin(self.output, self.pod, self.task)


class Line(NamedTuple):
    file: str
    number: int
    origin: Origin
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.text.strip()}"


class Scanner:
    def __init__(self, file: str, origin: Origin) -> None:
        self.file, self.origin = file, origin
        self.skipped: range | None = None  # the lines that it had no time for
        self._lines = self._bytes = 0
        self._following = _OPENING

    def scan(self, blocks: Iterable[bytes]) -> Iterator[Line]:
        last: deque[tuple[int, bytes]] = deque(maxlen=_LAST_BLOCKS)
        for number, block in self._numbered(blocks):
            if self._lines < _MOST_READ_LINES and self._bytes < _MOST_READ_BYTES:
                yield from self._read(number, block)
                continue
            if len(last) == _LAST_BLOCKS:
                self.skipped = range(self.skipped.start if self.skipped else last[0][0], last[1][0])
            last.append((number, block))
        for number, block in last:
            yield from self._read(number, block)

    def _numbered(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Blocks of whole lines, each with the number of its first."""
        number, rest, size, unbroken = 1, b"", 0, 0
        for block in blocks:
            size += len(block)
            unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
            if size > MOST_BYTES:
                raise too_large(self.file)
            if unbroken >= MOST_LINE_BYTES:
                raise InvalidInput(f"{self.file} is no log: line {number} is over {MOST_LINE_BYTES >> 20} MiB long.")
            whole, newline, rest = (rest + block).rpartition(b"\n")
            rest = _shortened(rest)
            if newline:
                yield number, whole + newline
                number += whole.count(b"\n") + 1
        if rest:
            yield number, rest + b"\n"

    def _read(self, number: int, block: bytes) -> Iterator[Line]:
        hits = sorted({start for needle in _NEEDLES for start in _lines_with(needle, block)}, reverse=True)
        position = 0
        while position < len(block) and (self._following or hits):
            if not self._following:
                number += block.count(b"\n", position, hits[-1])
                position = hits[-1]
            self._following -= 1
            if hits and hits[-1] == position:
                hits.pop()
                self._following = max(self._following, _FOLLOWING)
            end = block.index(b"\n", position)
            raw = _shortened(block[position:end])
            self._lines, self._bytes = self._lines + 1, self._bytes + len(raw)
            yield Line(self.file, number, *unwrap(raw.decode(errors="replace"), self.origin))
            number, position = number + 1, end + 1


def unwrap(text: str, origin: Origin) -> tuple[Origin, str]:
    """A line's writer, and its text without prefixes, colours and the progress bars that it overwrote."""
    text = _ESCAPE.sub("", text).rstrip()
    outer = _OUTER.match(text)
    assert outer is not None
    task, local, rank = outer["label"], origin.local, None
    text = text[outer.end() :]
    if "]<std" in text and len(parts := _TAG.split(text)) > 1:
        task = parts[-2]
        text = "".join(part for tag, part in zip(parts[1::2], parts[2::2], strict=True) if tag == task)
    if (tee := _TEE.match(text)) and not _RANK.match(text):
        local, text = int(tee[1]), text[tee.end() :]
    text = text.rpartition("\r")[2]
    if marked := _RANK.search(text):
        rank, text = int(marked[1]), text[marked.end() :]
    return Origin(origin.output, outer["pod"] or "", int(task) if task else None, local, rank), text


def too_large(file: str) -> InvalidInput:
    return InvalidInput(f"{file} holds over {MOST_BYTES >> 30} GiB. Give its end: tail -c 1G FILE | ddp-lab diagnose -")


def _shortened(line: bytes) -> bytes:
    return line if len(line) <= _HEAD_BYTES + _TAIL_BYTES else line[:_HEAD_BYTES] + line[-_TAIL_BYTES:]


def _lines_with(needle: bytes, block: bytes) -> Iterator[int]:
    if not all(byte in block for byte in needle):  # a single byte is much quicker to look for
        return
    position = 0
    while (position := block.find(needle, position)) >= 0:
        yield block.rfind(b"\n", 0, position) + 1
        position = block.index(b"\n", position)
