"""Moments that mean the same on a CPU and on a GPU, where the host runs ahead of the work."""

import time

import torch

_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


class Instant:
    """A moment on the host, and on the device's current stream."""

    __slots__ = ("_event", "host_s", "stream")

    def __init__(self, device: torch.device | None) -> None:
        self.host_s = time.perf_counter()
        self._event = self.stream = None
        if device is not None and device.type == "cuda":
            # torch.Event is faster, but records with the GIL held. Behind a hung kernel that would stop the heartbeat.
            self._event = torch.cuda.Event(enable_timing=True)
            self.stream = _current_stream(device)
            self._event.record(self.stream)

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def ms_since(self, earlier: "Instant") -> float:
        """The time between two moments where the work runs. On a GPU it waits for both to pass."""
        if self._event is None or earlier._event is None:
            return (self.host_s - earlier.host_s) * 1e3
        earlier._event.synchronize()
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event)


def _current_stream(device: torch.device) -> torch.cuda.Stream:
    """torch.cuda's own lookup takes five times as long, and a sharded model needs one for each collective."""
    current = torch.accelerator.current_stream(device.index)
    if (key := (current.device_index, current.stream_id)) not in _streams:
        _streams[key] = torch.cuda.current_stream(device)
    return _streams[key]
