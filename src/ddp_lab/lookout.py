"""Looks at a running job's folder, seldom enough not to slow it and soon enough to stop it in seconds."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from ddp_lab.diagnosis.rules import assess
from ddp_lab.runs.evidence import Evidence, read_evidence
from ddp_lab.runs.folder import RunFolder
from ddp_lab.runs.journal import bytes_written, list_journals
from ddp_lab.runs.records import Finding, Sighting

_GLANCE_S = 0.4
_BUSY_SHARE = 0.002  # of a core, while the ranks work
_IDLE_SHARE = 0.2
_PROMPT_S = 1.2  # the longest pause between looks, unless that would take more than the next share
_PROMPT_SHARE = 0.05
_OVERLAP_BYTES = 2**15  # of what was read before, so that collectives in flight are seen whole


class Lookout:
    def __init__(self, folder: RunFolder, hang_timeout_s: float | None, on_finding: Callable[[Finding], None]) -> None:
        self._folder, self._hang_timeout_s, self._on_finding = folder, hang_timeout_s, on_finding
        self._marks: dict[object, object] = {}
        self._written = self._read = 0
        self._progressed_at = self._looked_at = time.monotonic()
        self._next_glance = self._look_s = 0.0
        self._told: set[tuple[object, ...]] = set()

    def verdict(self, *, now: bool = False) -> Literal["failed", "hung"] | None:
        """Why to stop the job, if there is a reason. With `now`, something is known to have happened."""
        moment = time.monotonic()
        if not now and moment < self._next_glance:
            return None
        self._glance()
        self._next_glance = moment + max(_GLANCE_S, (time.monotonic() - moment) / _IDLE_SHARE)
        idle_s = moment - self._progressed_at
        is_overdue = self._hang_timeout_s is not None and idle_s >= self._hang_timeout_s
        # A long step looks idle too, so the longer nothing happens, the less often it is looked into.
        pause_s = self._look_s / _BUSY_SHARE if idle_s < 2 * _GLANCE_S else max(self._look_s / _IDLE_SHARE, idle_s / 8)
        if not (now or is_overdue) and moment - self._looked_at < min(
            pause_s, max(_PROMPT_S, self._look_s / _PROMPT_SHARE)
        ):
            return None
        evidence, is_hopeless = self._look()
        if is_hopeless:
            return "failed"
        return "hung" if is_overdue and _shows_a_hang(evidence, self._hang_timeout_s or 0.0) else None

    def _glance(self) -> None:
        journals = list_journals(self._folder.path)
        self._written = max((bytes_written(files, segments) for files, segments in journals.items()), default=0)
        pulses = {files: pulse for files in journals if (pulse := files.read_pulse())}
        marks = self._marks | {files: pulse.progress for files, pulse in pulses.items()}
        if marks != self._marks or not marks or any(pulse.patient for pulse in pulses.values()):
            self._marks, self._progressed_at = marks, time.monotonic()

    def _look(self) -> tuple[Evidence, bool]:
        started = time.process_time()
        evidence = read_evidence(self._folder, window_bytes=self._written - self._read + _OVERLAP_BYTES)
        findings, is_hopeless = assess(evidence)
        self._read, self._looked_at, self._look_s = self._written, time.monotonic(), time.process_time() - started
        for finding in findings:
            key = (finding.kind, finding.severity, *finding.ranks)
            if key not in self._told and finding.kind != "oversubscribed":
                self._told.add(key)
                with suppress(OSError):
                    self._folder.add_sighting(Sighting(time.time(), finding))
                if not is_hopeless:  # else the summary is about to say it
                    self._on_finding(finding)
        return evidence, is_hopeless


def _shows_a_hang(evidence: Evidence, timeout_s: float) -> bool:
    """Silence alone is not enough: on a full disk, a healthy rank cannot write its heartbeat."""
    ranks = [rank for rank in (*evidence.ranks, *evidence.spawners) if not rank.succeeded]
    return any(rank.journal.paused or rank.journal.stack or rank.idle_s >= timeout_s - 1 for rank in ranks)
