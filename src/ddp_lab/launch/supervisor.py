"""Supervises one job of the lab's own ranks: launches, monitors, stops and concludes it."""

import time
from collections.abc import Callable
from contextlib import suppress

from ddp_lab.analysis.conclusion import conclude
from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.phrases import warn
from ddp_lab.core.runs.records import Ending, Finding, Reason, Report, Result
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.agent import GRACE_S
from ddp_lab.launch.launchers.base import Launch, Ranks
from ddp_lab.launch.launchers.connected import ConnectedRanks
from ddp_lab.launch.monitor import SETTLE_S, Monitor
from ddp_lab.launch.signals import Interrupts, noting_signals

_TICK_S = 0.2


def supervise(launch: Launch, on_tick: Callable[[], None], on_finding: Callable[[Finding], None]) -> Result:
    started = time.monotonic()
    with noting_signals() as signals:
        try:
            ranks = start_ranks(launch)
        except (InvalidInput, Unsupported) as error:
            return refuse(launch, error)
        try:
            launch.folder.reserve_conclusion()
            reason = _watch(ranks, Monitor(launch.folder, launch.job.hang_timeout_s, on_finding), signals, on_tick)
            error_text = ranks.error() if reason == "finished" else None
            with suppress(OSError):
                launch.folder.write_ending(Ending(time.time(), reason, time.monotonic() - started, error_text))
            if not ranks.wait(0):
                ranks.terminate()
                ranks.wait(GRACE_S + 1)
        finally:
            ranks.close()
        return record_conclusion(launch)


def start_ranks(launch: Launch) -> Ranks:
    return ConnectedRanks(launch, launch.server) if launch.server else launch.job.launcher.build().start(launch)


def refuse(launch: Launch, error: InvalidInput | Unsupported) -> Result:
    """Conclude a job for which no rank is started."""
    launch.folder.rank(0).write(Report.of_refusal(type(error)(Secrets(launch.environment()).scrub(str(error)))))
    return record_conclusion(launch)


def _watch(ranks: Ranks, monitor: Monitor, signals: Interrupts, on_tick: Callable[[], None]) -> Reason:
    while not ranks.wait(_TICK_S):
        on_tick()
        if signals or ranks.were_interrupted():
            return "interrupted"
        if (verdict := monitor.verdict()) == "hung":
            return "hung"
        if verdict:
            ranks.wait(SETTLE_S)
            return "failed"
    return "interrupted" if signals or ranks.were_interrupted() else "finished"


def record_conclusion(launch: Launch, ending: Ending | None = None) -> Result:
    """`ending` stands in for the folder's own, which a full disk may have refused."""
    result = conclude(launch.folder, ending)
    try:
        launch.folder.write_result(result)
    except OSError as error:
        warn(f"result.json cannot be written to {launch.folder.path}: {error.strerror}")
    return result
