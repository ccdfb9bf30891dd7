"""Reads buckets_rank{r}.csv, which `log_buckets` writes."""

import csv
from contextlib import suppress
from typing import NamedTuple

from ddp_lab.core.runs.folder import RankFiles


class Reduction(NamedTuple):
    """Times are since the step began, on the GPU where there is one."""

    bucket: int
    is_last: bool  # of its backward pass, which has nothing left to compute
    size_bytes: int
    ready_ms: float
    done_ms: float


def read_reductions(files: RankFiles, measured_step: int) -> list[Reduction]:
    """`measured_step` counts from the end of the warm-up. Torn rows are left out."""
    reductions = []
    with suppress(OSError, csv.Error), files.path("buckets", "csv").open(encoding="utf-8", errors="replace") as file:
        for row in csv.DictReader(file):
            if row.get("iteration") == str(measured_step):
                with suppress(KeyError, TypeError, ValueError):
                    clock = "gpu" if row["ready_gpu_us"] else "host"
                    ready, done = (int(row[f"{moment}_{clock}_us"]) / 1e3 for moment in ("ready", "done"))
                    size = int(row["bucket_bytes"])
                    reductions.append(Reduction(int(row["bucket_index"]), row["is_last"] == "1", size, ready, done))
    return reductions
