"""The process group's timeout. Nothing can call a thread back out of MPI, so the rank is aborted, as with NCCL."""

import os
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist
from mpi4py import MPI

_ROUND_S = 0.5


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._calls: dict[int, tuple[str, float]] = {}  # by thread
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="ddp_lab MPI watchdog", daemon=True).start()

    def guard(self, name: str, call: Callable[[], object]) -> None:
        """Run `call` within the timeout, with MPI's errors turned into torch's."""
        thread = threading.get_ident()
        self._calls[thread] = name, time.monotonic()
        try:
            call()
        except MPI.Exception as error:
            raise dist.DistBackendError(f"MPI's {name} failed: {error}") from error
        finally:
            del self._calls[thread]

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_ROUND_S):
            for name, began in self._calls.copy().values():
                if time.monotonic() - began > self._timeout_s:
                    print(f"MPI's {name} timed out after {self._timeout_s:g} s.", file=sys.stderr, flush=True)
                    os.abort()
