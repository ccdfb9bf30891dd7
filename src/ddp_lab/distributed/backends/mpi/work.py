"""What an asynchronous call returns: a collective that a thread will run, or a send or receive under way."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor
from torch.futures import Future

from ddp_lab.distributed.backends.mpi.watchdog import Watchdog

_NO_TIMEOUT = timedelta(0)


class _Work(dist.Work):
    def __init__(self, name: str, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.outputs = name, list(outputs)

    def result(self) -> list[Tensor]:
        return self.outputs

    def _wait_at_most(self, timeout: timedelta | None) -> None:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise dist.DistBackendError(f"MPI's {self.name} timed out after {timeout.total_seconds():g} s")
                time.sleep(1e-4)


class Queued(_Work):
    def __init__(self, name: str, outputs: Sequence[Tensor]) -> None:
        super().__init__(name, outputs)
        errors: list[Exception] = []

        # To C++, Future.set_exception is a success whose value is an exception, and DDP crashes on that.
        # A callback that raises makes a real failure.
        def outcome(ended: Future[list[Tensor]]) -> list[Tensor]:
            if errors:
                raise errors[0]
            return ended.value()

        self._errors = errors
        # With its devices, a future makes the streams of callbacks and waiters wait for each other.
        self._ended: Future[list[Tensor]] = Future(devices=list({t.device for t in outputs if t.is_cuda}))
        self._future = self._ended.then(outcome)

    def end(self, error: Exception | None) -> None:
        self._errors.extend([error] if error else [])
        self._ended.set_result(self.outputs)

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self._wait_at_most(timeout)
        with suppress(RuntimeError):
            self._future.wait()
        if self._errors:
            raise self._errors[0]
        return True

    def get_future(self) -> Future[list[Tensor]]:
        return self._future


class Transfer(_Work):
    """MPI moves it on whenever the process is inside any MPI call. As with gloo, it has no future."""

    under_way: "set[Transfer]" = set()  # noqa: RUF012  (MPI uses their memory, also if the caller drops the work)

    def __init__(
        self,
        name: str,
        outputs: Sequence[Tensor],
        requests: list[MPI.Request],
        watchdog: Watchdog,
        conclude: Callable[[int], object],
    ) -> None:
        """`conclude(source)` is called once the requests have ended, and holds the memory until then."""
        super().__init__(name, outputs)
        self._requests, self._watchdog, self._conclude = requests, watchdog, conclude
        self._statuses = [MPI.Status() for _ in requests]
        self._error: Exception | None = None
        self._lock = threading.Lock()  # the recorder's thread asks too, and only one thread may use a request
        self.under_way.add(self)

    def is_completed(self) -> bool:
        if self._lock.acquire(blocking=False):
            try:
                self._advance(MPI.Request.Testall)
            finally:
                self._lock.release()
        return self not in self.under_way

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self._wait_at_most(timeout)
        with self._lock:
            self._advance(MPI.Request.Waitall)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        raise NotImplementedError(f"backend=mpi has no future for a {self.name}")

    def _source_rank(self) -> int:
        return self._statuses[0].source

    def _advance(self, ask: Callable[..., bool]) -> None:
        def advance() -> None:
            if ask(self._requests, self._statuses):
                self._conclude(self._source_rank())
                self.under_way.discard(self)

        if self in self.under_way:
            try:
                self._watchdog.guard(self.name, advance)
            except dist.DistBackendError as error:
                self._error = error
                self.under_way.discard(self)
