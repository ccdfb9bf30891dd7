"""Reads values and times from a GPU once it has got there by itself, so that the host never waits for it."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ddp_lab.distributed.instant import Instant

_ALL_MEMORY = ctypes.c_char * 2**46  # one type for every size, since ctypes builds a class for each
_WORDS: dict[int, Any] = {1: "B", 2: "H", 4: "I"}


class Device:
    """The device that the rank trains on, and the work that waits for it."""

    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        # While a CUDA graph is captured, even asking whether an event has passed would break the capture.
        self.capturing = False
        self.lock = threading.RLock()
        self._waiting: deque[tuple[Instant, Callable[[], None]]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def adopt(self, device: torch.device) -> None:
        if self.gpu is None and device.type == "cuda":
            self.gpu = device

    def later(self, action: Callable[[], None], now: Instant | None = None) -> None:
        """Call `action` once the device has done all that is queued now, and after earlier actions."""
        if self.gpu is None:
            action()
        else:
            self._waiting.append((now or Instant(self.gpu), action))

    def fetch(self, tensor: torch.Tensor, use: Callable[[torch.Tensor], None]) -> None:
        """Call `use` with the tensor's present values on the CPU."""
        if tensor.device.type == "cpu":
            use(tensor)
        elif tensor.device == self.gpu:
            copy = tensor.to("cpu", non_blocking=True)
            self.later(lambda: use(copy))

    def poll(self) -> None:
        if not self._waiting:
            return
        with self.lock:
            while self._waiting and not self.capturing and self._waiting[0][0].has_passed():
                self._waiting.popleft()[1]()


def is_plain(tensor: object) -> bool:
    """Whether reading it is safe: not sharded, fake, sparse, nested or on an unknown device."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized)
    )


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """About `most` evenly spread elements, as a view of one dimension where possible."""
    return _in_memory_order(tensor.detach()).reshape(-1)[:: stride(tensor.numel(), most)]


def sample_bytes(tensor: torch.Tensor, most: int) -> bytes:
    """The same for a CPU tensor, read straight from its memory: with cold caches a torch operator takes far longer."""
    if not tensor.is_contiguous():
        tensor = _in_memory_order(tensor.detach()).contiguous()
    elements = memory_of(tensor).cast(_WORDS.get(tensor.element_size(), "Q")) if tensor.data_ptr() else memoryview(b"")
    return elements[:: stride(len(elements), most)].tobytes()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous CPU tensor that is not empty, and whose storage was not freed."""
    return memoryview(_ALL_MEMORY.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def stride(elements: int, most: int) -> int:
    return 1 if elements <= most else elements // most | 1  # an odd one does not fall on one column of every row


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """For channels_last, this spares a copy."""
    return (
        tensor
        if tensor.is_contiguous()
        else tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    )
