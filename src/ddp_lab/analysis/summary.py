"""A job's metrics, from its ranks' steps."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

StepLine = Mapping[str, Any]
_PHASES = ("input_ms", "forward_ms", "backward_ms", "optimizer_ms", "comm_hidden_ms", "comm_exposed_ms")


def summarise(ranks: Sequence[Sequence[StepLine]]) -> dict[str, float]:
    """Only steps that every rank finished count, and a step lasts as long as on its slowest rank."""
    by_step: dict[int, list[StepLine]] = defaultdict(list)
    for lines in ranks:
        for line in lines:
            if isinstance(line.get("step_time_ms"), int | float):
                by_step[line["step"]].append(line)
    reporting = sum(1 for lines in ranks if lines)
    steps = [lines for _, lines in sorted(by_step.items()) if len(lines) >= reporting]
    if not steps:
        return {}
    metrics: dict[str, float] = {
        "total_steps": len(steps),
        "total_time_s": sum(_slowest(lines)["step_time_ms"] for lines in steps) / 1e3,
    }
    measured = [lines for lines in steps if not lines[0].get("warmup")]
    undisturbed = [lines for lines in measured if not any("compile_ms" in line for line in lines)]
    if timed := undisturbed or measured:
        metrics = _times(timed) | _throughput(timed) | _work(timed, steps[-1]) | _learning(measured) | metrics
    if compile_ms := sum(max(line.get("compile_ms", 0.0) for line in lines) for lines in steps):
        metrics |= {"compile_time_s": compile_ms / 1e3, "compiling_steps": len(measured) - len(undisturbed)}
    for name, source in (
        ("memory_peak_mib", "memory_peak_mib"),
        ("memory_reserved_peak_mib", "memory_reserved_mib"),
    ):
        if sizes := [line[source] for lines in steps for line in lines if source in line]:
            metrics[name] = max(sizes)
    if reporting == len(ranks):
        metrics |= _imbalance(timed, len(ranks))
    return {name: value if isinstance(value, int) else float(f"{value:.8g}") for name, value in metrics.items()}


def _slowest(lines: Sequence[StepLine]) -> StepLine:
    return max(lines, key=lambda line: line["step_time_ms"])


def _times(steps: Sequence[Sequence[StepLine]]) -> dict[str, float]:
    slowest = [_slowest(lines) for lines in steps]
    times = [line["step_time_ms"] for line in slowest]
    metrics = {
        "step_time_ms_median": statistics.median(times),
        "step_time_ms_mean": statistics.fmean(times),
        "step_time_ms_min": min(times),
        "step_time_ms_p95": statistics.quantiles(times, n=20, method="inclusive")[-1] if times[1:] else times[0],
        "step_time_ms_max": max(times),
    }
    for phase in _PHASES:
        if values := [line[phase] for line in slowest if phase in line]:
            metrics[f"{phase}_median"] = statistics.median(values)
    if "input_ms" in slowest[0] and sum(times):
        # The others wait for the rank whose input is slowest, inside their own later phases.
        waits = sum(max(line.get("input_ms", 0.0) for line in lines) for lines in steps)
        metrics["input_percent"] = 100 * waits / sum(times)
    hidden, exposed = (sum(line.get(name, 0.0) for line in slowest) for name in ("comm_hidden_ms", "comm_exposed_ms"))
    if hidden + exposed:
        metrics["comm_hidden_percent"] = 100 * hidden / (hidden + exposed)
    if "bucket_count" in slowest[-1]:
        metrics["bucket_count"] = slowest[-1]["bucket_count"]
    return metrics


def _imbalance(steps: Sequence[Sequence[StepLine]], ranks: int) -> dict[str, float]:
    """Where ranks give their own `compute_ms`: each waits for as long as the busiest computes beyond it."""
    if not steps or not all(len(lines) == ranks and "compute_ms" in line for lines in steps for line in lines):
        return {}
    waits = [[max(line["compute_ms"] for line in lines) - own["compute_ms"] for own in lines] for lines in steps]
    metrics: dict[str, float] = {}
    if total_ms := ranks * sum(_slowest(lines)["step_time_ms"] for lines in steps):
        metrics["wait_percent"] = 100 * sum(map(sum, waits)) / total_ms
    for rank in range(ranks):
        metrics[f"compute_ms_rank{rank}"] = statistics.median(lines[rank]["compute_ms"] for lines in steps)
        metrics[f"wait_ms_rank{rank}"] = statistics.median(step[rank] for step in waits)
        metrics[f"memory_peak_mib_rank{rank}"] = max(lines[rank].get("memory_peak_mib", 0.0) for lines in steps)
    return metrics


def _throughput(steps: Sequence[Sequence[StepLine]]) -> dict[str, float]:
    seconds = sum(_slowest(lines)["step_time_ms"] for lines in steps) / 1e3
    samples, tokens, padding, shared = (
        sum(line.get(name) or 0 for lines in steps for line in lines)
        for name in ("samples", "tokens", "padding_tokens", "shared_tokens")
    )
    metrics: dict[str, float] = {}
    if samples and seconds:
        metrics |= {"samples_per_s": samples / seconds, "global_batch_samples": round(samples / len(steps))}
    if tokens and seconds:
        metrics["tokens_per_s"] = tokens / seconds
        if "padding_tokens" in steps[0][0]:
            metrics["padding_percent"] = 100 * padding / (tokens - shared + padding)
    return metrics


def _work(steps: Sequence[Sequence[StepLine]], last: Sequence[StepLine]) -> dict[str, float]:
    """For each rank: the operations that its real tokens need, beside what its device does in matrix products."""
    seconds = sum(_slowest(lines)["step_time_ms"] for lines in steps) / 1e3
    if not seconds or not all("flops" in line for lines in steps for line in lines):
        return {}
    achieved = sum(statistics.fmean(line["flops"] for line in lines) for lines in steps) / seconds / 1e12
    metrics = {"tflops_per_s": achieved}
    if rates := [line["matmul_tflops_per_s"] for line in last if line.get("matmul_tflops_per_s")]:
        rate = statistics.fmean(rates)
        metrics |= {"matmul_tflops_per_s": rate, "matmul_percent": 100 * achieved / rate}
    return metrics


def _learning(steps: Sequence[Sequence[StepLine]]) -> dict[str, float]:
    losses = [lines[0].get("loss") for lines in steps]
    metrics: dict[str, float] = {}
    if None not in losses:  # a mean without the NaNs would look healthy
        metrics |= {"loss_mean": statistics.fmean(losses), "loss_last": losses[-1]}  # type: ignore[arg-type, dict-item]
    if "skipped" in steps[0][0]:
        metrics["skipped_steps"] = sum(bool(lines[0].get("skipped")) for lines in steps)
    return metrics
