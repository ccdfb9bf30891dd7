"""Which metrics a comparison judges, and which way is better for each."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ddp_lab.analysis.intervals import Direction
from ddp_lab.analysis.plain_text import printable
from ddp_lab.errors import InvalidInput, suggest

STEP_TIME = "step_time_ms_median"
# The first that a run has is judged. workload=collectives has no steps, and its fitted line not at all sizes.
DEFAULTS = (STEP_TIME, "busbw_gbps_mean", "link_busbw_gbps_min")
_SHOWN = (
    "step_time_ms_p95",
    "samples_per_s",
    "tokens_per_s",
    "bucket_count",
    "comm_hidden_ms_median",
    "comm_exposed_ms_median",
    "loss_mean",
    "memory_peak_mib",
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
    default = next((name for name in DEFAULTS if name in known), STEP_TIME)
    return list(chosen.values()) or [Metric(default, direction(default))]


def shown_beside(default: Metric, known: Collection[str]) -> list[str]:
    return [name for name in _SHOWN if name in known and name != default.name]
