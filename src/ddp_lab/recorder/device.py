"""Reads values and times from a GPU once it has got there by itself, so that the host never waits for it."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable

import torch

from ddp_lab.instant import Instant


class Device:
    """The device that the rank trains on, and the work that waits for it."""

    def __init__(self) -> None:
        self.current = torch.device("cpu")
        # While a CUDA graph is captured, even asking whether an event has passed would break the capture.
        self.capturing = False
        self.lock = threading.RLock()
        self._waiting: deque[tuple[Instant, Callable[[], None]]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def adopt(self, device: torch.device) -> None:
        if device.type == "cuda" and self.current.type != "cuda":
            self.current = device

    def now(self) -> Instant:
        return Instant(self.current)

    def later(self, action: Callable[[], None]) -> None:
        """Call `action` once the device has done all that is queued now, and after earlier actions."""
        if self.current.type == "cuda":
            self._waiting.append((self.now(), action))
        else:
            action()

    def fetch(self, tensor: torch.Tensor, use: Callable[[torch.Tensor], None]) -> None:
        """Call `use` with the tensor's present values on the CPU."""
        if tensor.device.type == "cpu":
            use(tensor)
        elif tensor.device == self.current:
            copy = tensor.to("cpu", non_blocking=True)
            self.later(lambda: use(copy))

    def poll(self) -> None:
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
    tensor = tensor.detach()
    if not tensor.is_contiguous():  # as for channels_last, where this spares a copy
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = tensor.reshape(-1)
    # An odd stride does not fall on the same column of every row.
    return flat if len(flat) <= most else flat[:: len(flat) // most | 1]


def to_bytes(tensor: torch.Tensor) -> bytes:
    """A CPU tensor's memory, without NumPy, which the user's environment may lack."""
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
