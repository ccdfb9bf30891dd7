"""One job in a scheduler's queue, seen from where it was submitted. Its supervisor runs inside the allocation."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Ending, Finding, Result
from ddp_lab.launch.launchers.base import Launch, Ticket
from ddp_lab.launch.signals import noting_signals
from ddp_lab.launch.supervisor import record_conclusion

_TICK_S = 0.2
_CANCEL_S = 30.0  # for a cancelled job to leave
_VERDICT_S = 60.0  # for the scheduler to say whether a failure was its doing
_LAG_S = 5.0


def follow(
    launch: Launch,
    ticket: Ticket,
    on_tick: Callable[[str], None],
    on_finding: Callable[[Finding], None],
    behind: Sequence[Ticket] = (),
) -> Result:
    """`on_tick` gets the job's state. Ctrl-C also cancels the jobs that are `behind` it."""
    folder, new_sightings = launch.folder, launch.folder.follow_sightings()
    unfailed_at = time.monotonic()
    with noting_signals() as signals:
        while not signals and (state := ticket.state(soon=folder.read_ending() is not None)):
            on_tick(state)
            folder.refresh()
            result = folder.read_result()
            if result is None or result.status != "failed":
                unfailed_at = time.monotonic()
            if result and (result.status == "passed" or time.monotonic() - unfailed_at >= _VERDICT_S):
                return result
            for sighting in new_sightings():
                on_finding(sighting.finding)
            time.sleep(_TICK_S)
        if signals:
            for each in reversed((ticket, *behind)):  # the last first, so that none starts in the place of another
                each.cancel()
            return abandon(launch, ticket)
        result, ending, verdict = _last_word(folder), folder.read_ending(), ticket.verdict()
        if result and (verdict is None or result.status == "passed" or (ending and ending.reason == "hung")):
            return result
        error = None if verdict else ticket.error()
        return _conclude(launch, Ending(time.time(), "failed", ending.wall_s if ending else 0.0, error, verdict))


def abandon(launch: Launch, ticket: Ticket) -> Result:
    """Conclude a job that was cancelled from here."""
    deadline = time.monotonic() + _CANCEL_S
    while launch.folder.read_result() is None and ticket.state(soon=True) and time.monotonic() < deadline:
        time.sleep(_TICK_S)
    return _last_word(launch.folder) or _conclude(launch, Ending(time.time(), "interrupted"))


def _last_word(folder: RunFolder) -> Result | None:
    """A network file system may show this host the result only some seconds after the job has ended."""
    folder.refresh()
    deadline = time.monotonic() + (_LAG_S if folder.read_contact() else 0)
    while (result := folder.read_result()) is None and time.monotonic() < deadline:
        time.sleep(_TICK_S)
        folder.refresh()
    return result


def _conclude(launch: Launch, ending: Ending) -> Result:
    with suppress(OSError):
        launch.folder.write_ending(ending)
    return record_conclusion(launch)
