"""Which metrics a comparison judges, and which way is better for each."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ddp_lab.analysis.plain_text import printable
from ddp_lab.core.errors import InvalidInput, suggest

Direction = Literal["lower", "higher"]  # which is better

TIME_PER_TOKEN, TIME_PER_SAMPLE, TIME_PER_STEP = "time_per_token_us", "time_per_sample_ms", "step_time_ms_mean"
# What a job costs: all of its measured time, for each unit of work. A median step would hide pauses, and the time of
# any step would count a larger batch as a loss.
COSTS = (TIME_PER_TOKEN, TIME_PER_SAMPLE, TIME_PER_STEP)
# The first that both sides have is judged. workload=collectives has no steps, and its fitted line not at all sizes.
DEFAULTS = (*COSTS, "busbw_gbps_mean", "link_busbw_gbps_min")
_SHOWN = (
    "step_time_ms_median",
    "step_time_ms_p95",
    "samples_per_s",
    "tokens_per_s",
    "memory_peak_mib",
    "model_state_mib",
    "bucket_count",
    "comm_hidden_ms_median",
    "comm_exposed_ms_median",
    "loss_mean",
    "busbw_gbps_mean",
    "busbw_gbps_max",
    "bandwidth_gbps",
    "latency_us",
    "link_busbw_gbps_min",
)
# A name carries its unit. The first pattern that matches whole words of it decides.
_DIRECTIONS: tuple[tuple[str, Direction | None], ...] = (
    ("comm_hidden_ms|loss_scale", None),
    ("per_(s|sec|second|ms|us|min|minute|hour)|[kmg](b|ib|bit)_s|gbps", "higher"),
    ("speedup|comm_hidden_percent|mfu|tflops|efficiency|accuracy", "higher"),
    ("s|ms|us|ns|seconds|mib|gib|bytes|loss|error|perplexity|wrong|skipped|(input|wait|padding)_percent", "lower"),
)


@dataclass(frozen=True)
class Metric:
    name: str
    better: Direction | None


def direction(name: str) -> Direction | None:
    return next((better for words, better in _DIRECTIONS if re.search(f"(^|_)({words})(_|$)", name)), None)


def with_costs(metrics: Mapping[str, float]) -> dict[str, float]:
    """The costs follow from the rates, which every release has written."""
    rates = ((TIME_PER_TOKEN, "tokens_per_s", 1e6), (TIME_PER_SAMPLE, "samples_per_s", 1e3))
    return {cost: second / metrics[rate] for cost, rate, second in rates if metrics.get(rate, 0) > 0} | dict(metrics)


def cost(metrics: Mapping[str, float]) -> float | None:
    """Of one run, in its finest unit of work."""
    costs = with_costs(metrics)
    return next((costs[name] for name in COSTS if name in costs), None)


def shared_default(*sides: Collection[str]) -> Metric | None:
    """Each side is the names of its metrics."""
    name = next((name for name in DEFAULTS if all(name in side for side in sides)), None)
    return Metric(name, direction(name)) if name else None


def choose_metrics(wanted: Sequence[str], known: Collection[str]) -> list[Metric]:
    """Each of `wanted` is NAME, NAME:lower or NAME:higher."""
    chosen = {}
    for text in wanted:
        name, _, suffix = text.rpartition(":")
        if suffix == "lower" or suffix == "higher":
            chosen[name] = Metric(name, "lower" if suffix == "lower" else "higher")
        elif name in known and text not in known:
            raise InvalidInput(f"--metric {text}: say which is better with {name}:lower or {name}:higher.")
        else:
            name = text
            chosen[name] = Metric(name, direction(name))
        if name not in known:
            raise InvalidInput(f"--metric {name}: no run has this metric. {printable(suggest(name, known))}")
    return list(chosen.values())


def shown_beside(judged: Sequence[Metric], known: Collection[str]) -> list[str]:
    return [name for name in _SHOWN if name in known and all(name != metric.name for metric in judged)]
