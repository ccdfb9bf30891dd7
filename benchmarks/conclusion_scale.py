"""The time and the peak memory of concluding and of reporting one large run, each in a process of its own."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from diagnosis_scale import write_rank

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.records import Ending

JOB = Path(__file__).parents[1] / "tests" / "fixtures" / "format_1" / "watch" / "job.json"
CONCLUDE = """
import pathlib, sys
from ddp_lab.analysis.conclusion import conclude
from ddp_lab.core.runs.folder import RunFolder
folder = RunFolder(pathlib.Path(sys.argv[1]))
folder.write_result(conclude(folder))
"""
JOURNAL_STEPS = 200  # more than is read of a journal's end at 512 ranks


def write_run(folder: RunFolder, ranks: int, steps: int) -> None:
    """Lines as a training workload writes them. The last rank is slow throughout, and stalls in the end."""
    folder.write_job(json.loads(JOB.read_text()) | {"world_size": ranks, "steps": steps})
    folder.write_ending(Ending(0.0, "hung"))
    dice = random.Random(0)

    def figures() -> str:
        times = {"step_time_ms": 200, "input_ms": 1, "forward_ms": 50, "backward_ms": 140, "optimizer_ms": 9}
        line = {name: round(ms * dice.gauss(1, 0.01), 4) for name, ms in times.items()}
        line |= {"loss": 2 + dice.random(), "grad_norm": dice.random(), "samples": 16, "tokens": 4096}
        return json.dumps(line | {"memory_resident_mib": 900.5, "memory_peak_mib": 950.5})[1:]

    endings = [figures() for _ in range(1000)]
    for rank in range(ranks):
        with folder.rank(rank).path("metrics", "jsonl").open("w") as file:
            for step, ending in enumerate(dice.choices(endings, k=steps)):
                file.write(f'{{"step": {step}, "warmup": {"true" if step < 3 else "false"}, {ending}\n')
        write_rank(folder.path, rank, ranks, steps, first_step=max(0, steps - JOURNAL_STEPS))


def measure(*arguments: str) -> str:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    wall_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return f"{wall_s:6.1f} s, {cpu_s:6.1f} s of CPU, {usage.ru_maxrss / 1024:4.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--steps", type=int, nargs="+", default=[5000], help="50,000 take 7 GiB of disk")
    options = parser.parse_args()
    for steps in options.steps:
        with tempfile.TemporaryDirectory() as name:
            folder = RunFolder(Path(name))
            write_run(folder, options.ranks, steps)
            size = sum(path.stat().st_size for path in folder.path.glob("metrics_*"))
            print(f"{options.ranks} ranks by {steps:,} steps, {size / 2**20:,.0f} MiB of metrics")
            print(f"  conclude {measure('-c', CONCLUDE, name)}", flush=True)
            print(f"  report   {measure('-m', 'ddp_lab', 'report', name)}")
            result = folder.read_result()
            print(f"  {result.metrics['total_steps']:,} steps, {[(f.kind, f.ranks) for f in result.findings]}")


if __name__ == "__main__":
    main()
