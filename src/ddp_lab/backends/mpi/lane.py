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
import torch.distributed as dist
from torch import Tensor

from ddp_lab.backends.mpi.watchdog import Watchdog
from ddp_lab.backends.mpi.work import Finished, Queued


class Lane:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last: Queued | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._thread = threading.Thread(target=self._serve, name="ddp_lab MPI collectives", daemon=True)
        self._thread.start()

    def run(
        self,
        name: str,
        act: Callable[[], object],
        outputs: Sequence[Tensor],
        device: torch.device | None,
        is_async: bool,
    ) -> dist.Work:
        """`device` is the GPU on whose current stream the inputs are being computed, if any."""
        # A future's callback runs on the lane's thread, and may wait for a collective of its own, as PowerSGD's do.
        if threading.get_ident() != self._thread.ident:
            if is_async:
                work = self._last = Queued(name, outputs)
                ready = torch.cuda.current_stream(device).record_event() if device else None
                self._queue.put(functools.partial(self._carry_out, work, act, device, ready))
                return work
            self._drain()
        self._watchdog.guard(name, act)
        return Finished(name, outputs)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _drain(self) -> None:
        if self._last is not None:
            with suppress(RuntimeError):  # that is for its own caller to see
                self._last.get_future().wait()
            self._last = None

    def _serve(self) -> None:
        while task := self._queue.get():
            task()
            del task  # and with it the tensors

    def _carry_out(
        self, work: Queued, act: Callable[[], object], device: torch.device | None, ready: torch.cuda.Event | None
    ) -> None:
        try:
            if device is None or ready is None:
                self._watchdog.guard(work.name, act)
            else:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                # On a stream of their own, the copies need not wait for the rest of the backward pass.
                torch.cuda.set_stream(stream := self._streams[device])
                stream.wait_event(ready)
                self._watchdog.guard(work.name, act)
                stream.synchronize()
        except Exception as error:
            work.end(error)
        else:
            work.end(None)
