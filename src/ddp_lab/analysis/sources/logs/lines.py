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
    b"Killed",
    b"Segmentation",
    b": line ",
    b"with return code",
    b"GLOBAL_RANK",
    b"with PID",
    b"BAD TERMINATION",
    b"Error Snippet",
)
# These tell of a process's end, unlike a traceback that may have been caught.
_FAILURES = (
    b"failed (exitcode",
    b"death signal",
    b"Watchdog caught",
    b"Aborting process",
    b"terminate called",
    b"terminated with",
    b"Fatal Python",
    b"srun: error",
    b"CANCELLED AT",
    b"noticed that process",
    b"Process name: ",
    b"with return code",
    b"kill event",
    b"BAD TERMINATION",
    b"Error Snippet",
)
_UNCAUGHT = re.compile(rb"\[rank\d{1,6}\]: Traceback")
_FOLLOWING, _OPENING = 40, 400  # lines that are read after a needle, and at the start
# A log may be full of needles. When that many lines or bytes have been read, only its last blocks still are, and
# those around a failure, until three times as many have been.
_MOST_READ_LINES, _MOST_READ_BYTES, _LAST_BLOCKS = 200_000, 64 * 2**20, 8
_HEAD_BYTES, _TAIL_BYTES = 6000, 2000  # what is kept of a long line
_MOST_WRITERS = 4  # of one line
_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|[\0\ufeff]")
_OUTER = re.compile(
    r"(?:\[pod/(?P<pod>[^/\s]{1,253})/[^\]\s]{1,63}\] ?"  # kubectl logs --prefix
    r"|(?P<service>[a-z][\w.-]{0,80}[-_]\d{1,4}) {1,80}\|(?: |$))?"  # docker compose
    # kubectl logs --timestamps, the container runtime's own file, and most tools that collect logs
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?(?: |$))?"
    r"(?: {0,6}(?P<label>\d{1,6}):(?: |$))?"  # srun --label
    r"(?P<ray>\((?:[^()]{1,200} )?pid=\d{1,9}(?:, ip=[^()\s]{1,253})?\)(?: |$))?"
)
# pdsh, as under DeepSpeed's launcher. A word counts as a host once it has come before a line of torch or a launcher.
_HOST = re.compile(
    r"(localhost|(?=[\w.]{0,60}[-.\d])(?!\d+:)[a-z\d][a-z\d._-]{0,252}): "
    r"(?:\[rank\d+\]:|Traceback \(most|\[?[IWEF]\d{3,4} \d\d:|\[[\d :,-]{23}\] \[[A-Z]+\] \[)"
)
_MOST_HOSTS = 2**14
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")  # Ray
# mpirun --tag-output marks each write, so a line may have several. Open MPI 5 adds a space.
_TAG = re.compile(r"\[[\w.@-]{1,80},(\d{1,6})\]<std(?:out|err)>:(?: (?=\S|  \S|    \S))?")
# torch marks an uncaught exception and its C++ messages. These may land in the midst of another rank's line.
_RANK = re.compile(r"\[rank(\d{1,6})\]:(?: |(?=\[[IWEF][\d ]))")
_TEE = re.compile(r"\[[A-Za-z_]{1,40}(\d{1,4})\]:")  # torchrun --tee
_ERROR = re.compile(r"[\w.]{0,200}(?:Error|Exception): ")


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
        self.length = self._lines = self._bytes = 0  # the first counts all lines, also those that were not read
        self.has_ray_prefix = False
        self._following, self._hosts = _OPENING, set[str]()

    def scan(self, blocks: Iterable[bytes]) -> Iterator[Line]:
        last: deque[tuple[int, bytes]] = deque()
        failures: deque[bool] = deque([True], _LAST_BLOCKS + 2)  # in those blocks, and in the one before them
        for number, block in self._numbered(blocks):
            if not last and self._has_time(shares=1):
                yield from self._read(number, block)
                continue
            last.append((number, block))
            failures.append(self._has_time(shares=3) and _shows_a_failure(block))
            if len(last) <= _LAST_BLOCKS:
                continue
            oldest = last.popleft()
            if failures[0] or failures[1] or failures[2]:
                yield from self._read(*oldest)
            else:
                self.skipped = range(self.skipped.start if self.skipped else oldest[0], last[0][0])
        for number, block in last:
            yield from self._read(number, block)

    def _has_time(self, shares: int) -> bool:
        return self._lines < shares * _MOST_READ_LINES and self._bytes < shares * _MOST_READ_BYTES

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
        self.length = number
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
            for origin, text in self._unwrap(raw.decode(errors="replace")):
                yield Line(self.file, number, origin, text)
            number, position = number + 1, end + 1

    def _unwrap(self, text: str) -> Iterator[tuple[Origin, str]]:
        """A line's writers, each with its text without prefixes, colours and the progress bars that it overwrote."""
        text = _ESCAPE.sub("", text).replace("\xa0", " ").rstrip()  # as in a log that was copied from a web page
        if len(self._hosts) < _MOST_HOSTS and (named := _HOST.match(text)):
            self._hosts.add(named[1])
        host, _, rest = text.partition(":")
        host, text = (host, rest[1:]) if host in self._hosts else ("", text)
        outer = _OUTER.match(text)
        assert outer is not None
        task, local = outer["label"], self.origin.local
        text = text[outer.end() :]
        if outer["ray"]:
            self.has_ray_prefix, text = True, _REPEATED.sub("", text)
        if "]<std" in text and len(parts := _TAG.split(text)) > 1:
            task = parts[-2]
            text = "".join(part for tag, part in zip(parts[1::2], parts[2::2], strict=True) if tag == task)
        if (tee := _TEE.match(text)) and not _RANK.match(text):
            local, text = int(tee[1]), text[tee.end() :]
        origin = Origin(
            self.origin.output, outer["pod"] or outer["service"] or host, int(task) if task else None, local
        )
        *overwritten, shown = text.split("\r")
        # Another rank's progress bar may also have overwritten an error.
        errors = [part for part in overwritten[:1] if _ERROR.match(part) or _RANK.match(part)]
        for part in (*errors, shown):
            unmarked, *marked = _RANK.split(part, maxsplit=_MOST_WRITERS)
            if not marked or _ERROR.match(unmarked):
                yield origin, unmarked
            for rank, own in zip(marked[::2], marked[1::2], strict=True):
                yield origin._replace(rank=int(rank)), own


def too_large(file: str) -> InvalidInput:
    return InvalidInput(f"{file} holds over {MOST_BYTES >> 30} GiB. Give its end: tail -c 1G FILE | ddp-lab diagnose -")


def _shows_a_failure(block: bytes) -> bool:
    return any(word in block for word in _FAILURES) or _UNCAUGHT.search(block) is not None


def _shortened(line: bytes) -> bytes:
    return line if len(line) <= _HEAD_BYTES + _TAIL_BYTES else line[:_HEAD_BYTES] + line[-_TAIL_BYTES:]


def _lines_with(needle: bytes, block: bytes) -> Iterator[int]:
    if not all(byte in block for byte in needle):  # a single byte is much quicker to look for
        return
    position = 0
    while (position := block.find(needle, position)) >= 0:
        yield block.rfind(b"\n", 0, position) + 1
        position = block.index(b"\n", position)
