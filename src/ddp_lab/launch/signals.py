"""What the supervisor does with the signals that it gets."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)  # as schedulers give before the end


class Interrupts(list[float]):
    """When Ctrl-C and its kin arrived."""

    def __call__(self, _number: int, _frame: object) -> None:
        self.append(time.time())


@contextmanager
def noting_signals() -> Iterator[Interrupts]:
    """Turns Ctrl-C and its kin into entries of a list, so that stopping and concluding are never cut short.

    Inside another, it gives the same list.
    """
    if isinstance(outer := signal.getsignal(signal.SIGTERM), Interrupts):
        yield outer
        return
    received = Interrupts()
    with _handling(dict.fromkeys(INTERRUPTS, received)):
        yield received


@contextmanager
def passing_signals_on(deliver: Callable[[int], None], interrupts: Interrupts) -> Iterator[None]:
    """Calls `deliver` from the handler itself, so that a supervisor stuck in a write still passes signals on."""

    def handle(number: int, frame: object) -> None:
        if number in INTERRUPTS:
            interrupts(number, frame)
        deliver(number)

    with _handling(dict.fromkeys((*INTERRUPTS, *WARNINGS), handle)):
        yield


@contextmanager
def _handling(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    """A signal that is ignored, as SIGHUP under nohup, stays so, and children inherit that."""
    previous = {
        number: signal.signal(number, handler)
        for number, handler in handlers.items()
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
