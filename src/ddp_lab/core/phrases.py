"""Short, readable lists and numbers for messages."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

_MAX_RUNS = 8


def ranks_phrase(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 4-7`."""
    ordered = sorted(set(ranks))
    runs: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(runs) > _MAX_RUNS:
        return f"ranks {', '.join(runs[:_MAX_RUNS])}, ... ({len(ordered)} in all)"
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(runs)}"


def name_some(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    """Four significant digits or so, and no exponent for the usual sizes."""
    if not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def step_line(metrics: Mapping[str, Any], total_steps: int | None) -> str:
    """One rank's step, for logs and the progress line."""
    parts = [f"step {metrics['step'] + 1}" + (f"/{total_steps}" if total_steps else "")]
    parts.append(f"{number(metrics['step_time_ms'])} ms")
    if "loss" in metrics:
        parts.append(f"loss {number(metrics['loss']) if metrics['loss'] is not None else 'nan'}")
    if metrics.get("samples") and metrics["step_time_ms"]:
        parts.append(f"{number(metrics['samples'] / metrics['step_time_ms'] * 1e3)} samples/s a rank")
    for kind in ("allocated", "reserved") if "memory_allocated_mib" in metrics else ("resident",):
        if f"memory_{kind}_mib" in metrics:
            parts.append(f"{metrics[f'memory_{kind}_mib']:,.0f} MiB {kind}")
    return "  ".join(parts) + ("  (warm-up)" if metrics.get("warmup") else "")


@functools.cache  # so it is said once
def warn(text: str) -> None:
    """Past sys.stderr's buffer: a line that is stuck there would turn the exit status into 120."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"ddp_lab: {text}\n"))
