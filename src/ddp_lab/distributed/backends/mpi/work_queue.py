"""Runs one communicator's collectives in the order of their calls.

MPI's nonblocking collectives advance only while the process is inside MPI, and lack the tuned algorithms. So an
asynchronous collective is a blocking one on a thread, which mpi4py runs without the GIL. A blocking collective
runs on its caller's thread, since handing it over would take longer than a small message does.
"""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ddp_lab.distributed.backends.mpi.watchdog import Watchdog
from ddp_lab.distributed.backends.mpi.work import Queued


class WorkQueue:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last: Queued | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._thread = threading.Thread(target=self._serve, name="ddp_lab MPI collectives", daemon=True)
        self._thread.start()

    def run(self, name: str, act: Callable[[], object]) -> None:
        """Now, after all that was submitted."""
        if self._last is not None and threading.get_ident() != self._thread.ident:
            with suppress(RuntimeError):  # that is for its own caller to see
                self._last.get_future().wait()
            self._last = None
        self._watchdog.guard(name, act)

    def submit(
        self, name: str, act: Callable[[], object], outputs: Sequence[Tensor], gpu: torch.device | None
    ) -> Queued:
        """`gpu` is the device on whose current stream the inputs are being computed, if any."""
        work, ready = Queued(name, outputs), torch.cuda.current_stream(gpu).record_event() if gpu else None
        # A future's callback runs on the queue's thread, and may wait for a collective of its own, as PowerSGD's do.
        if threading.get_ident() == self._thread.ident:
            self._carry_out(work, act, gpu, ready)
        else:
            self._last = work
            self._queue.put(functools.partial(self._carry_out, work, act, gpu, ready))
        return work

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while task := self._queue.get():
            task()
            del task  # and with it the tensors

    def _carry_out(
        self, work: Queued, act: Callable[[], object], gpu: torch.device | None, ready: torch.cuda.Event | None
    ) -> None:
        try:
            if gpu is None or ready is None:
                self._watchdog.guard(work.name, act)
            else:
                if gpu not in self._streams:
                    self._streams[gpu] = torch.cuda.Stream(gpu)
                torch.cuda.set_device(gpu)  # else this thread would make a context on GPU 0
                # On a stream of their own, the copies need not wait for the rest of the backward pass.
                with torch.cuda.stream(stream := self._streams[gpu]):
                    stream.wait_event(ready)
                    self._watchdog.guard(work.name, act)
                    stream.synchronize()
        except Exception as error:
            work.end(error)
        else:
            work.end(None)
