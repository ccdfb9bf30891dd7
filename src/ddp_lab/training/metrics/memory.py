"""Adds the rank's memory to each step's line."""

import resource
from typing import Any

import torch

from ddp_lab.core.step import Step
from ddp_lab.training.hooks import Hooks

_MIB = 2**20


class MemoryGauge(Hooks):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held_by_graphs: int | None = None

    def step_begin(self, step: Step) -> None:
        if self._device.type == "cuda":
            if self._held_by_graphs is None:
                self._held_by_graphs = _held_by_graphs(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        metrics.update(memory_now(self._device))
        if self._held_by_graphs:
            metrics["memory_peak_mib"] = round(metrics["memory_peak_mib"] + self._held_by_graphs / _MIB, 1)


def _held_by_graphs(device: torch.device) -> int:
    """The bytes that CUDA graphs work in. The allocator counts them as free, though nothing else can have them."""
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == device.index]
    return sum(s["total_size"] - s["allocated_size"] for s in segments if any(s["segment_pool_id"]))


def memory_now(device: torch.device, *, whole_device: bool = False) -> dict[str, float]:
    """This rank's memory. `whole_device` adds what the driver says of a GPU, which takes longer to ask."""
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * resource.getpagesize()
    sizes = {"memory_resident_mib": resident, "memory_peak_mib": resident}
    if device.type == "cuda":
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        sizes["memory_allocated_mib"] = statistics["allocated_bytes"]["all"]["current"]
        sizes["memory_reserved_mib"] = statistics["reserved_bytes"]["all"]["current"]
        sizes["memory_peak_mib"] = statistics["allocated_bytes"]["all"]["peak"]
        if whole_device:
            sizes["memory_free_mib"], sizes["memory_total_mib"] = torch.cuda.mem_get_info(device)
    else:
        sizes["memory_peak_mib"] = max(resident, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return {name: round(size / _MIB, 1) for name, size in sizes.items()}
