"""One rank's window, and its view of its peers'. Everything here is local: no method waits for another rank."""

import os
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from ddp_lab.distributed.ulysses import cuda_memory, host_memory
from ddp_lab.distributed.ulysses.base_path import Direction

MEMORIES = {"cpu": host_memory, "cuda": cuda_memory}


class Window:
    """A buffer laid out like the output, into which each peer writes its block."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self.device, self._memory = rank, device, MEMORIES[device.type]
        self._buffers: dict[int, Tensor] = {}  # by their owner's rank
        self._descriptors: list[int] = []
        self._last_use = torch.cuda.Event() if device.type == "cuda" else None

    @property
    def nbytes(self) -> int:
        return self._buffers[self._rank].numel()

    @property
    def descriptor(self) -> int:
        """What the peers need to register this window, between `allocate` and `register`."""
        return self._descriptors[0]

    def allocate(self, nbytes: int) -> None:
        self._descriptors.append(self._memory.create(nbytes, self.device))
        self._attach(self._rank, self.descriptor, nbytes)

    def register(self, descriptors: Mapping[int, int | None]) -> None:
        """Map the peers' windows, which are as large as this one."""
        self._descriptors += [descriptor for descriptor in descriptors.values() if descriptor is not None]
        for peer, descriptor in descriptors.items():
            if descriptor is None:
                raise OSError(f"the window of rank {peer} did not arrive: too many open files")
            self._attach(peer, descriptor, self.nbytes)
        self._close_descriptors()

    def write(self, tensor: Tensor, output: Tensor, direction: Direction) -> None:
        """Put each block in its final place in its receiver's window, and this rank's own in `output`."""
        ranks, length = len(self._buffers), tensor.shape[direction.gather]
        blocks = tensor.chunk(ranks, direction.scatter)
        try:
            for turn in range(1, ranks + 1):  # each rank starts at another, so no link carries all at once
                peer = (self._rank + turn) % ranks
                target = output if peer == self._rank else self._shaped_like(output, peer)
                target.narrow(direction.gather, self._rank * length, length).copy_(blocks[peer])
        finally:
            self._mark_use()
        # The host waits for its own stream. A stream that waited for a peer's would hang if the peer died.
        self.settle()

    def read(self, output: Tensor, direction: Direction) -> None:
        """Copy the peers' blocks out, since the next call overwrites the window."""
        window, total = self._shaped_like(output, self._rank), output.shape[direction.gather]
        length = total // len(self._buffers)
        for start, end in ((0, self._rank * length), ((self._rank + 1) * length, total)):
            if count := end - start:
                output.narrow(direction.gather, start, count).copy_(window.narrow(direction.gather, start, count))
        self._mark_use()

    def settle(self) -> None:
        """Wait until this rank's GPU has done all that it was given to do with any window."""
        if self._last_use is not None:
            self._last_use.synchronize()

    def dispose(self) -> None:
        """Let go of every window. The memory outlives this for as long as a peer has it mapped."""
        self.settle()
        self._buffers.clear()
        self._close_descriptors()

    def _attach(self, owner: int, descriptor: int, nbytes: int) -> None:
        with torch.inference_mode(False):  # else only calls in inference mode could write to it
            self._buffers[owner] = self._memory.attach(descriptor, nbytes, self.device)

    def _shaped_like(self, output: Tensor, owner: int) -> Tensor:
        return self._buffers[owner][: output.nbytes].view(output.dtype).view(output.shape)

    def _mark_use(self) -> None:
        if self._last_use is not None:
            self._last_use.record(torch.cuda.current_stream(self.device))

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def __del__(self) -> None:
        """A window that could not be disposed of, or never was, is freed with its last reference."""
        self._close_descriptors()
        with suppress(RuntimeError):
            self.settle()  # unmapping what a queued copy still reads would break the CUDA context
