"""Puts Python's tracebacks together again from lines that interleave."""

import re
from dataclasses import dataclass, field

from ddp_lab.analysis.diagnosis.unplaced import DISAGREEMENT
from ddp_lab.analysis.sources.logs.lines import Line, Origin
from ddp_lab.core import frames

_OPENER = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:, in (\S+)|$)')  # a SyntaxError's names no function
_ERROR = re.compile(r"(?:[\w<>]{1,80}\.){0,20}(_?[A-Z][A-Z\d_]{0,20}[a-z]\w{0,80}|error|gaierror|timeout)(:(?: .*)?)?")
_ERROR_NAME = re.compile(r"Error|Exception|Interrupt|Exit|Iteration")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored|Exception in thread|--- Logging error")
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
RAY_ERROR = re.compile(r"^\[Rank (\d{1,6}(?:,\d{1,6}){0,1023}) Error Snippet\]:$")  # of all ranks that had that one
_LAUNCHERS = ("distributed/launcher/api.py", "accelerate/commands/")
_MOST_LINES, _MOST_MESSAGE_LINES, _MOST_OPEN = 200, 6, 2**14
# The backends' own words. A script's own lost connection or timeout, as in a download, matches none of them.
_COMMUNICATION = re.compile(
    r"gloo/transport|Gloo connectFullMesh|Dist(Backend|Network|Store)Error|NCCL (error|communicator was aborted)"
    r"|WorkNCCL\(|monitoredBarrier|Application timeout caused|store->get\("
)
_LOST_CONTACT = re.compile(
    r"Connection (reset|closed)|Broken pipe|Socket Timeout|[Tt]imed out|^MPI\w*(Error|Exception)"
)
_IN_A_COLLECTIVE = re.compile(r"torch/(distributed/(distributed_c10d|rendezvous|utils)|nn/parallel/distributed)\.py$")
_OWN_FAULT = re.compile(
    r"EADDRINUSE|ddress already in use|unhandled cuda error|invalid usage|CUDA error|does not support|not supported"
)


@dataclass
class Traceback:
    line: Line  # that of the error, once it has come
    error: str = ""  # "ValueError: ..."
    stack: frames.Stack = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    order: int = 0
    tasks: list[int] = field(default_factory=list)  # the ranks that Ray says it is of
    is_chained: bool = False
    is_survived: bool = False  # the job's output went on

    @property
    def where(self) -> str | None:
        return frames.nearest_line((file, line) for file, line, _ in self.stack)

    @property
    def is_of_a_victim(self) -> bool:
        """Only a collective or the rendezvous failed."""
        is_inside = bool(self.stack and _IN_A_COLLECTIVE.search(self.stack[0][0]))
        has_lost_contact = _COMMUNICATION.search(self.error) or (is_inside and _LOST_CONTACT.search(self.error))
        return bool(has_lost_contact) and not _OWN_FAULT.search(self.error) and not self.is_disagreement

    @property
    def is_disagreement(self) -> bool:
        return DISAGREEMENT.search(self.error) is not None

    @property
    def is_of_a_launcher(self) -> bool:
        return any(part in file for file, _, _ in self.stack for part in _LAUNCHERS)

    @property
    def reached_the_top(self) -> bool:
        """One that was caught and printed begins at the function that caught it."""
        return bool(self.stack) and self.stack[-1][2] in ("<module>", "_run_module_as_main")


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[Origin, Traceback] = {}
        self._closed: dict[Origin, Traceback] = {}  # their messages may go on
        self._before: dict[Origin, str] = {}  # the line that introduces the next one
        self._of_ray: tuple[int, list[int]] = 0, []  # the number of the last such line of Ray's, and its ranks

    def read(self, line: Line) -> Traceback | None:
        """The traceback that this line completes."""
        origin, text = line.origin, line.text
        if _CHAINED.match(text) or _IGNORED.match(text) or _SPAWNED.match(text):
            self._before[origin] = text
            self._closed.pop(origin, None)
        elif ranks := RAY_ERROR.match(text):
            self._of_ray = line.number, list(map(int, ranks[1].split(",")))
            self._open.pop(origin, None)
        elif opener := _OPENER.search(text):
            self._begin(line, f"{opener[0]}:")
        elif ", line " in text and (frame := _FRAME.search(text)):
            traceback = self._open.get(origin) or self._begin(line, "Traceback (most recent call last):")
            traceback.stack = [(frame[1], int(frame[2]), frame[3] or "<module>"), *traceback.stack[:_MOST_LINES]]
            traceback.text = [*traceback.text[-_MOST_LINES:], f"  {text[frame.start() :]}"]
        elif origin in self._open:
            return self._go_on(line, self._open[origin])
        elif (closed := self._closed.get(origin)) and text:
            # Without a rank's mark, the next line may be anyone's.
            is_next = origin.rank is not None and line.number <= closed.line.number + 4 * _MOST_MESSAGE_LINES
            if is_next and not text.startswith(("[", "frame #")) and closed.error.count("\n") < _MOST_MESSAGE_LINES:
                closed.error += f"\n{text}"
            else:
                del self._closed[origin]
        return None

    def _begin(self, line: Line, opener: str) -> Traceback:
        if len(self._open) + len(self._closed) + len(self._before) > _MOST_OPEN:
            self._open, self._closed, self._before = {}, {}, {}
        outer = self._closed.pop(line.origin, None)
        # As for an error in a DataLoader's worker, whose message holds that worker's traceback.
        is_inner = outer is not None and "Original Traceback" in line.text
        traceback = self._open[line.origin] = Traceback(line, text=[opener], is_chained=is_inner)
        number, ranks = self._of_ray
        traceback.tasks = ranks if line.number == number + 1 else []
        return traceback

    def _go_on(self, line: Line, traceback: Traceback) -> Traceback | None:
        text = line.text.removeprefix("  | ")  # of an exception group
        follows_code = traceback.text[-1].startswith("  ") and line.origin.rank is not None
        error = _ERROR.fullmatch(text)
        if not error or not (follows_code or _ERROR_NAME.search(error[1])):
            if text.startswith("    ") and traceback.text[-1].startswith("  File "):
                traceback.text.append(text)
            return None
        del self._open[line.origin]
        before = self._before.pop(line.origin, "")
        if _IGNORED.match(before):
            return None
        self._closed[line.origin] = traceback
        if spawned := _SPAWNED.match(before):
            line = line._replace(origin=line.origin._replace(local=int(spawned[1])))
        elif traceback.tasks:
            line = line._replace(origin=line.origin._replace(task=traceback.tasks[0]))
        traceback.line, traceback.error = line, error[1] + (error[2] or "")
        traceback.is_chained |= bool(_CHAINED.match(before))
        return traceback
