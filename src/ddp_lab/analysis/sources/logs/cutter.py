"""Sorts what the logs say into attempts.

A log is cut wherever an attempt may have ended. A piece then joins the first attempt that it does not contradict,
and so do the logs of a job's other nodes and ranks.
"""

import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ddp_lab.analysis.sources.logs.attempt import Attempt, Death
from ddp_lab.analysis.sources.logs.lines import Line, Origin
from ddp_lab.analysis.sources.reading import MOST_RANKS

MOST_ATTEMPTS = 20  # the newest are kept
QUIET_LINES = 300  # so many lines with no sign of a failure mean that the job runs
MOST_KEPT = 64  # of the tracebacks, aborts and stacks that no rank has marked
ONLY_KILLED = re.compile(r"^(?:Killed|Segmentation fault(?: \(core dumped\))?)$")  # of any command
_SLURM_FILE = re.compile(r"slurm-(\d+(?:_\d+)?)\.")


@dataclass
class _Output:
    """How far one file, or one pod's part of it, has been read."""

    pod: str = ""
    piece: Attempt = field(default_factory=Attempt)
    earliest: int = 0  # the first attempt that this piece may belong to
    run: int = 0  # how often the job is known to have been started anew
    ending: str = ""  # "failed": a launcher has reported a death. "over": nothing of this attempt runs any more
    ended_at: int = 0  # the order of that report
    progress: int = 0  # lines of it since then
    has_agent_ended: bool = False


class Logs:
    """The attempts in all the logs that were read."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.dropped = 0
        self.order = itertools.count(1)
        self.first_ranks: dict[Origin, set[int]] = {}  # of each node, as far as a line gives both kinds of rank

    def add(self, piece: Attempt, earliest: int) -> int:
        """Returns the number of the attempt that it has become part of."""
        for index in range(max(earliest - self.dropped, 0), len(self.attempts)):
            if self.attempts[index].admits(piece):
                self.attempts[index].absorb(piece)
                return self.dropped + index
        self.attempts.append(piece)
        if len(self.attempts) > MOST_ATTEMPTS:
            del self.attempts[0]
            self.dropped += 1
        return self.dropped + len(self.attempts) - 1


class Cutter:
    """Cuts one file into pieces. A subclass reads its lines, and tells this what they say of the job's course."""

    def __init__(self, logs: Logs, file: str, attempt: int | None) -> None:
        self._logs, self._file = logs, file
        job = _SLURM_FILE.match(PurePath(file).name)
        self._marks: dict[Hashable, Hashable] = {
            key: value for key, value in (("attempt", attempt), ("job", job and job[1])) if value is not None
        }
        self._outputs: dict[str, _Output] = {}
        self._output = _Output()
        self._last_number = 0

    @property
    def _piece(self) -> Attempt:
        return self._output.piece

    def _turn_to(self, line: Line) -> None:
        """Makes the piece that it belongs to the current one."""
        origin = line.origin
        if origin.pod not in self._outputs and len(self._outputs) < MOST_RANKS:
            self._outputs[origin.pod] = _Output(origin.pod)
        self._output = self._outputs.get(origin.pod, self._output)
        if line.number > self._last_number + QUIET_LINES:
            self._progress(lines=QUIET_LINES)
        self._last_number = line.number
        if self._output.has_agent_ended and origin.rank is not None:
            self._cut()
        self._note_speaker(origin)

    def _finish(self, length: int) -> None:
        """The file has ended, after so many lines."""
        for output in self._outputs.values():
            self._output = output
            if not self._piece.has_failed and len(self._outputs) == 1:
                for traceback in self._piece.tracebacks:
                    traceback.is_survived |= traceback.line.number + QUIET_LINES < length
            self._forget_kills(before=length - QUIET_LINES)
            self._cut()

    def _note_speaker(self, origin: Origin) -> None:
        if origin not in self._piece.speakers and len(self._piece.speakers) < MOST_RANKS:
            self._piece.speakers[origin] = None
            if origin.rank is not None and origin.local is not None:
                self._logs.first_ranks.setdefault(origin.node, set()).add(origin.rank - origin.local)

    def _cut(self, *, is_final: bool = False) -> None:
        output = self._output
        output.piece.files[self._file] = None
        output.piece.marks = {**self._marks, **output.piece.marks, ("run", self._file, output.pod): output.run}
        output.earliest = self._logs.add(output.piece, output.earliest)
        output.piece, output.has_agent_ended = Attempt(), False
        if is_final:
            output.run, output.ending = output.run + 1, ""

    def _mark(self, key: Hashable, value: Hashable) -> None:
        if self._piece.marks.get(key, value) != value:
            self._cut()
        self._piece.marks[key] = value

    def _progress(self, lines: int) -> None:
        output = self._output
        for traceback in self._piece.tracebacks[-MOST_KEPT:]:
            traceback.is_survived |= traceback.order > output.ended_at
        self._forget_kills(before=self._last_number + 1)
        output.progress += lines
        if output.ending and output.progress > 1:
            self._piece.went_on = output.ending == "over" or output.has_agent_ended
            self._cut(is_final=output.ending == "over")
            output.ending = ""
        elif lines == QUIET_LINES and not self._piece.has_failed:  # those that no rank marked were caught
            self._piece.tracebacks = [each for each in self._piece.tracebacks if each.line.origin.rank is not None]

    def _forget_kills(self, before: int) -> None:
        """If the output went on, the command that the shell spoke of was not the job."""
        said = self._piece.last_words
        self._piece.last_words = [each for each in said if each.number >= before or not ONLY_KILLED.match(each.text)]

    def _end(self, ending: str) -> None:
        self._output.ending, self._output.progress = max(self._output.ending, ending), 0
        self._output.ended_at = next(self._logs.order)

    def _die(self, line: Line, who: Origin, code: int, pid: int | None = None, **details: Any) -> None:
        death = Death(line, who, next(self._logs.order), code, pid, **details)
        key = (who.node, pid or who.local)
        before = self._piece.deaths.get(key, death)  # torchrun's summary repeats it
        self._piece.deaths[key] = death._replace(line=before.line, order=before.order)
        self._end("failed")

    def _abort(self, line: Line) -> None:
        self._piece.aborts = [*self._piece.aborts[-MOST_KEPT:], (line, next(self._logs.order))]
