"""Looks at a running job's folder, seldom enough not to slow it and soon enough to stop it in seconds."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from ddp_lab.analysis.diagnosis.rules import Fatality, assess
from ddp_lab.core.runs.events import Joined
from ddp_lab.core.runs.evidence import Evidence, read_evidence
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.git_state import record_git_state
from ddp_lab.core.runs.journal import bytes_written, list_journals
from ddp_lab.core.runs.records import Finding, Sighting

_GLANCE_S = 0.4
_BUSY_PAUSE_S = 1.2  # between looks while the ranks work
# The most of a core that looking may take, while the ranks work and while they do not.
_BUSY_SHARE, _IDLE_SHARE = 0.01, 0.2
# A look reads what is new and this much before it. Most are shallow, and every so many is deep.
_SHALLOW_BYTES, _DEEP_BYTES, _DEEP_EVERY = 2**12, 2**18, 50
SETTLE_S = 0.5  # for the other ranks to meet the same failure, so that the first is not blamed for it
# A rank is "failing" from its exception until its exit, and may be saving meanwhile.
Verdict = Literal["failing", "dead", "deadlock", "hung"]


class Monitor:
    def __init__(self, folder: RunFolder, hang_timeout_s: float | None, on_finding: Callable[[Finding], None]) -> None:
        self._folder, self._hang_timeout_s, self._on_finding = folder, hang_timeout_s, on_finding
        self._marks: dict[object, object] = {}
        self._written = self._read = self._exits = 0
        self._progressed_at = self._looked_at = time.monotonic()
        self._next_glance = self._look_s = 0.0
        self._looks, self._has_told = 0, False
        self.errors: list[Finding] = []  # of the last look at a whole folder
        self.ranks_seen = 0
        self._told: set[tuple[object, ...]] = set()

    def verdict(self) -> Verdict | None:
        """Why the job cannot go on, if there is a reason."""
        moment, before, self._exits = time.monotonic(), self._exits, self._folder.count_exits()
        now = self._exits > before
        if not now and moment < self._next_glance:
            return None
        self._glance()
        self._next_glance = moment + max(_GLANCE_S, (time.monotonic() - moment) / _IDLE_SHARE)
        idle_s = moment - self._progressed_at
        is_overdue = self._hang_timeout_s is not None and idle_s >= self._hang_timeout_s
        is_busy = idle_s < _GLANCE_S and not now
        # A long step looks idle too, so the longer nothing happens, the less often it is looked into.
        pause_s = (
            max(_BUSY_PAUSE_S, self._look_s / _BUSY_SHARE) if is_busy else max(idle_s / 8, self._look_s / _IDLE_SHARE)
        )
        if not (now or is_overdue) and moment - self._looked_at < pause_s:
            return None
        evidence, fatality = self._look(deep=not is_busy)
        verdict: Verdict | None = fatality
        if fatality and (failed := [rank for rank in evidence.launched if rank.crash or rank.died_at]):
            verdict = "dead" if any(rank.exit for rank in failed) else "failing"  # any deadlock is the wait for those
        is_hung = is_overdue and _shows_a_hang(evidence, self._hang_timeout_s or 0.0)
        return "hung" if is_hung and (fatality is None or self._has_told) else verdict

    def tell(self) -> None:
        """Report the root cause, once."""
        if not self._has_told:
            self._has_told = True
            for finding in assess(read_evidence(self._folder, _DEEP_BYTES))[0][:1]:
                self._on_finding(finding)

    def _glance(self) -> None:
        with suppress(OSError):
            record_git_state(self._folder)  # now, since the checkout may move on during a long job
        journals, before = list_journals(self._folder.path), self._written
        self._written = max((bytes_written(files, segments) for files, segments in journals.items()), default=0)
        if self._written == before:
            heartbeats = {files: heartbeat for files in journals if (heartbeat := files.read_heartbeat())}
            marks, self._marks = (
                self._marks,
                self._marks | {files: heartbeat.progress for files, heartbeat in heartbeats.items()},
            )
            if marks == self._marks and marks and not any(heartbeat.patient for heartbeat in heartbeats.values()):
                return
        self._progressed_at = time.monotonic()

    def _look(self, deep: bool) -> tuple[Evidence, Fatality | None]:
        self._looks += 1
        started, new_bytes = time.process_time(), max(0, self._written - self._read)
        # A short job is read whole, since some findings need many steps.
        deep = deep or self._looks % _DEEP_EVERY == 0 or self._written < 2**15
        evidence = read_evidence(self._folder, new_bytes + (_DEEP_BYTES if deep else _SHALLOW_BYTES))
        findings, fatality = assess(evidence)
        news = [finding for finding in findings if _key(finding) not in self._told and finding.kind != "oversubscribed"]
        if not deep and (news or fatality):  # the beginning of it may have been cut off
            return self._look(deep=True)
        if evidence.ranks and all(rank.journal.all(Joined) for rank in evidence.ranks):
            self.errors, self.ranks_seen = [each for each in findings if each.severity == "error"], len(evidence.ranks)
        self._read, self._looked_at = self._written, time.monotonic()
        self._look_s = min(time.process_time() - started, 2 * self._look_s + 0.005)  # one deep look sets no pace
        for finding in news:
            self._told.add(_key(finding))
            with suppress(OSError):
                self._folder.add_sighting(Sighting(time.time(), finding))
            if not fatality:  # else the summary is about to say it
                self._on_finding(finding)
        return evidence, fatality


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.severity, *finding.ranks


def _shows_a_hang(evidence: Evidence, timeout_s: float) -> bool:
    """Silence alone is not enough: on a full disk, a healthy rank cannot write its heartbeat."""
    ranks = [rank for rank in (*evidence.ranks, *evidence.spawners) if not rank.succeeded]
    return any(rank.journal.paused or rank.journal.stack or rank.idle_s >= timeout_s - 1 for rank in ranks)
