"""One job, in the parent: launch, watch, stop, conclude."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ddp_lab.conclusion import conclude
from ddp_lab.errors import InvalidInput, Unsupported
from ddp_lab.keeper import GRACE_S
from ddp_lab.launchers.base import Launch, Ranks
from ddp_lab.launchers.linked import LinkedRanks
from ddp_lab.lookout import Lookout
from ddp_lab.runs.records import Ending, Finding, Reason, Report, Result
from ddp_lab.secrets import Secrets

_TICK_S, _QUIET_TICK_S = 0.2, 0.4  # a script has no progress line
_SETTLE_S = 0.5  # for the other ranks to meet the same failure, so that the first is not blamed for it


def supervise(launch: Launch, on_tick: Callable[[], None], on_finding: Callable[[Finding], None]) -> Result:
    started = time.monotonic()
    with noting_signals() as signals:
        try:
            ranks: Ranks = LinkedRanks(launch, launch.hub) if launch.hub else launch.job.launcher.build().start(launch)
        except (InvalidInput, Unsupported) as error:
            return refuse(launch, error)
        try:
            launch.folder.reserve_conclusion()
            reason = _watch(
                launch, ranks, Lookout(launch.folder, launch.job.hang_timeout_s, on_finding), signals, on_tick
            )
            error_text = ranks.error() if reason == "finished" else None
            with suppress(OSError):
                launch.folder.write_ending(Ending(time.time(), reason, time.monotonic() - started, error_text))
            if not ranks.wait(0):
                ranks.terminate()
                ranks.wait(GRACE_S + 1)
        finally:
            ranks.close()
        return record_conclusion(launch)


def refuse(launch: Launch, error: InvalidInput | Unsupported) -> Result:
    """Conclude a job for which no rank is started."""
    launch.folder.rank(0).write(Report.of_refusal(type(error)(Secrets(launch.environment()).scrub(str(error)))))
    return record_conclusion(launch)


def _watch(launch: Launch, ranks: Ranks, lookout: Lookout, signals: list[int], on_tick: Callable[[], None]) -> Reason:
    exited = 0
    while not ranks.wait(_QUIET_TICK_S if launch.program else _TICK_S):
        on_tick()
        if signals or ranks.were_interrupted():
            return "interrupted"
        exited, before = launch.folder.count_exits(), exited
        if verdict := lookout.verdict(now=exited > before):
            if verdict == "failed":
                ranks.wait(_SETTLE_S)
            return verdict
    return "interrupted" if signals or ranks.were_interrupted() else "finished"


def record_conclusion(launch: Launch) -> Result:
    result = conclude(launch.folder)
    try:
        launch.folder.write_result(result)
    except OSError as error:
        print(f"warning: result.json cannot be written to {launch.folder.path}: {error.strerror}", file=sys.stderr)
    return result


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Turns Ctrl-C and its kin into entries of a list, so that stopping and concluding are never cut short.

    Inside another, it gives the same list.
    """
    if isinstance(outer := signal.getsignal(signal.SIGTERM), _Signals):
        yield outer
        return
    received = _Signals()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, received) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Signals(list[int]):
    def __call__(self, number: int, _frame: object) -> None:
        self.append(number)
