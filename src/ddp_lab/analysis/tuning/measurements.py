"""Reads a probe's run folder, and merges what its ranks measured."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_lab.analysis.summary import summarise
from ddp_lab.analysis.tuning.layout import arrival_order
from ddp_lab.analysis.tuning.network import Network
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.probes import Backward, Model, Probe, has_probe, read_probe


@dataclass(frozen=True)
class GroupBackward:
    """A backward pass of the whole group, in which a gradient is ready once it is on every rank."""

    ready_ms: list[list[float]]  # [model][gradient], with the last at 0; empty if the model took no part
    queued_ms: list[list[float]]
    unused: list[set[int]]  # on every rank
    tail_ms: float  # from the last gradient to the end
    busy: float


@dataclass(frozen=True)
class Measurements:
    bucket_cap_mb: float | None  # what the job would have used
    step_time_ms: float  # the probe's median
    probe: Probe  # of rank 0
    arrivals: list[list[int]]  # for each model
    steps: list[list[GroupBackward]]
    network: Network

    @property
    def models(self) -> list[Model]:
        return self.probe.models


def read_measurements(folder: RunFolder) -> Measurements:
    job = folder.read_job()
    if job.get("probe_buckets") is not True:
        raise InvalidInput(f"{folder.path} is no probe. Give a folder of tune, or of a run with probe_buckets=true.")
    if not has_probe(folder.rank(0)):
        raise InvalidInput(
            f"{folder.path} holds no measurements: the job ended before its `steps`, or no "
            "DistributedDataParallel wrapper reduced a gradient in them. Only such a job has buckets to tune."
        )
    first = read_probe(folder.rank(0))
    if len(first.group) < 2:
        raise InvalidInput("A single rank reduces nothing, so its bucket size does not matter. Raise world_size.")
    if any(model.rebuilds and model.rebuilt is None for model in first.models):
        raise InvalidInput(f"DDP had not yet settled on its buckets when {folder.path} ended. Raise warmup_steps.")
    probes = [first, *(read_probe(folder.rank(rank)) for rank in first.group if rank)]
    metrics = summarise([folder.rank(rank) for rank in folder.ranks_with_steps()])
    steps = _merge(probes)
    if not steps or "step_time_ms_median" not in metrics:
        raise InvalidInput(f"{folder.path} has no measured step that all ranks finished alike. Run tune again.")
    arrivals = [
        arrival_order(model, next((b.queued_ms[n] for b in first.backwards if b.queued_ms[n]), []))
        for n, model in enumerate(first.models)
    ]
    cap = job.get("bucket_cap_mb")
    return Measurements(
        bucket_cap_mb=cap if isinstance(cap, int | float) and cap > 0 else None,
        step_time_ms=metrics["step_time_ms_median"],
        probe=first,
        arrivals=arrivals,
        steps=steps,
        network=Network(first.costs, len(first.group), first.backend, _wire_bytes(job, first)),
    )


def _merge(probes: Sequence[Probe]) -> list[list[GroupBackward]]:
    by_step: dict[int, list[list[Backward]]] = defaultdict(lambda: [[] for _ in probes])
    for rank, probe in enumerate(probes):
        for backward in probe.backwards:
            by_step[backward.step][rank].append(backward)
    return [
        [_merge_pass(backwards, probes) for backwards in zip(*ranks, strict=True)]
        for _, ranks in sorted(by_step.items())
        if len({tuple(tuple(map(len, backward.ready_ms)) for backward in passes) for passes in ranks}) == 1
    ]


def _merge_pass(ranks: Sequence[Backward], probes: Sequence[Probe]) -> GroupBackward:
    models = range(len(ranks[0].ready_ms))
    ready = [_latest([rank.ready_ms[n] for rank in ranks]) for n in models]
    queued = [_latest([rank.queued_ms[n] for rank in ranks]) for n in models]
    last = max((ms for model in ready for ms in model), default=0.0)
    shares = [rank.cores / max(probe.load_cores, 1e-3) for rank, probe in zip(ranks, probes, strict=True)]
    return GroupBackward(
        ready_ms=[[ms - last for ms in model] for model in ready],
        queued_ms=[[ms - last for ms in model] for model in queued],
        unused=[{i for i in range(len(ready[n])) if all(r.ready_ms[n][i] is None for r in ranks)} for n in models],
        tail_ms=-last,
        busy=1.0 if probes[0].on_gpu else min(1.0, statistics.fmean(shares)),
    )


def _latest(ranks: Sequence[Sequence[float | None]]) -> list[float]:
    """DDP takes the parameters without a gradient for ready as soon as the first gradient comes."""
    filled = []
    for times in ranks:
        first = min((ms for ms in times if ms is not None), default=0.0)
        filled.append([first if ms is None else ms for ms in times])
    return [max(times) for times in zip(*filled, strict=True)]


def _wire_bytes(job: dict[str, Any], probe: Probe) -> int | None:
    name = job.get("comm_hook") or (None if job.get("log_buckets") else probe.hook) or "none"
    known = {"none": 0, "allreduce_hook": 0, "sum_hook": 0, "fp16": 2, "bf16": 2}
    return known.get(str(name).removesuffix("_compress_hook"))
