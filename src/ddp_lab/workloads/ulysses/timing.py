"""Times both paths, the vote and a plain copy side by side, so that a drift of the machine falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing

import torch

from ddp_lab.distributed.ulysses.agreement import Agreement
from ddp_lab.distributed.ulysses.all_to_all import Ulysses
from ddp_lab.distributed.ulysses.base_path import GATHER_HEADS, SCATTER_HEADS, all_to_all
from ddp_lab.distributed.ulysses.fast_path import Stance
from ddp_lab.workloads.ulysses.bench import Bench

RoundTrip = Callable[[], object]
_VOTES_PER_SAMPLE = 20


def time_paths(bench: Bench, sequences: Mapping[int, int]) -> None:
    """`sequences` gives the sequence length for each size in KiB."""
    ctx, study = bench.ctx, bench.study
    with bench.new_ulysses(study.fast_path) as ulysses, closing(Agreement(bench.group, bench.timeout_s)) as agreement:
        clock = _Clock(bench, agreement)
        _time_steps(bench, clock, ulysses)
        ctx.add_metrics(vote_us=_time_vote(bench, clock, agreement))
        fallbacks = []
        for size_kib, sequence in sequences.items():
            tensor = bench.new_input(sequence)
            times_us = {
                name: round(round_trip_s / 2 * 1e6, 1)
                for name, round_trip_s in clock.medians_s(_contenders(bench, ulysses, tensor)).items()
            }
            ctx.add_metrics(**{f"{name}_{size_kib}kib_us": time_us for name, time_us in times_us.items()})
            if "fast" in times_us:
                fallbacks += [f"at {size_kib} KiB: {ulysses.fallback_reason}"] if ulysses.fallback_reason else []
                ctx.add_metrics(**{f"speedup_{size_kib}kib": round(times_us["base"] / times_us["fast"], 2)})
        if study.fast_path == "auto":
            ctx.add_check("timed_fast_path", not fallbacks, "; ".join(fallbacks) or "it was in use at every size")
        if ctx.device.type == "cuda":
            gpu = str(torch.cuda.get_device_properties(ctx.device).uuid)
            if len(set(agreement.attempt("naming the GPUs", lambda: gpu))) < ctx.world_size:
                ctx.add_note(
                    "Ranks share a GPU, so NVLink was not measured and NCCL goes through sockets. "
                    "Judge the fast path against the copy, not the base path."
                )


class _Clock:
    def __init__(self, bench: Bench, agreement: Agreement) -> None:
        self._ctx, self._agreement = bench.ctx, agreement

    def once_s(self, action: RoundTrip) -> float:
        """From a common start until this rank's device has finished."""
        self._ctx.mark_progress()
        self._synchronize()
        self._agreement.attempt("starting the clock", lambda: None)
        started = time.perf_counter()
        action()
        self._synchronize()
        return time.perf_counter() - started

    def medians_s(self, contenders: Mapping[str, RoundTrip]) -> dict[str, float]:
        """The contenders take turns. A sample lasts as long as on its slowest rank."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self._ctx.job.total_steps):
            for name, action in contenders.items():
                action()  # or it would pay for the caches and the allocator that the one before left
                samples[name].append(self._slowest(self.once_s(action)))
        return {name: statistics.median(times[self._ctx.job.warmup_steps :]) for name, times in samples.items()}

    def _slowest(self, seconds: float) -> float:
        return max(self._agreement.attempt("stopping the clock", lambda: seconds))

    def _synchronize(self) -> None:
        if self._ctx.device.type == "cuda":
            torch.cuda.synchronize(self._ctx.device)


def _time_steps(bench: Bench, clock: _Clock, ulysses: Ulysses) -> None:
    """The job's steps, for `compare`: round trips of the configured input."""
    job, tensor = bench.ctx.job, bench.new_input(bench.study.sequence)
    for step in range(job.total_steps):
        seconds = clock.once_s(lambda: ulysses.gather_heads(ulysses.scatter_heads(tensor)))
        bench.ctx.files.add_step({"step": step, "warmup": step < job.warmup_steps, "step_time_ms": seconds * 1e3})


def _time_vote(bench: Bench, clock: _Clock, agreement: Agreement) -> float:
    ballot = ("[3, 64, 8, 64] torch.bfloat16 (cpu)", tuple(Stance(bench.study.max_window_bytes)))  # like a call's

    def votes() -> None:
        for _ in range(_VOTES_PER_SAMPLE):
            agreement.attempt("timing the vote", lambda: ballot)

    return round(clock.medians_s({"vote": votes})["vote"] / _VOTES_PER_SAMPLE * 1e6, 1)


def _contenders(bench: Bench, ulysses: Ulysses, tensor: torch.Tensor) -> dict[str, RoundTrip]:
    """The base path is bare, with no vote, and the fast path has all of its own."""
    group, spare = bench.group, torch.empty_like(tensor)
    contenders: dict[str, RoundTrip] = {
        "base": lambda: all_to_all(all_to_all(tensor, SCATTER_HEADS, group), GATHER_HEADS, group),
        "copy": lambda: tensor.copy_(spare.copy_(tensor)),
    }
    if bench.study.fast_path == "auto":
        contenders["fast"] = lambda: ulysses.gather_heads(ulysses.scatter_heads(tensor))
    return contenders
