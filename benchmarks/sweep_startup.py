"""A sweep of tiny jobs beside as many torchrun launches of a bare script, and how fast the lab answers."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAB = [sys.executable, "-m", "ddp_lab"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def seconds(command: list[str], folder: str, status: int = 0) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    if done.returncode != status:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    jobs = parser.parse_args().jobs
    tiny = ["workload.param_count=4", "workload.param_mib=0.0625", "device=cpu"]
    sweep = [*LAB, "workload=reducer", *tiny, f"bucket_cap_mb=range(1,{jobs + 1})", "-m"]
    script = str(Path(__file__).resolve().with_name("bare_reducer.py"))

    with tempfile.TemporaryDirectory() as folder:
        seconds([*TORCHRUN, script, "1"], folder)  # fills the file cache for both sides
        sweeps, launches = [], []
        for job in range(jobs):
            if job % 7 == 0:
                sweeps.append(seconds(sweep, folder))
            launches.append(seconds([*TORCHRUN, script, str(job + 1)], folder))
        help_s = statistics.median(seconds([*LAB, "--help"], folder) for _ in range(5))
        refusal_s = statistics.median(seconds([*LAB, "workload=sft", "steps=0"], folder, status=2) for _ in range(5))

    lab = statistics.median(sweeps)
    print(f"{jobs} torchrun launches  {sum(launches):6.1f} s")
    print(f"one sweep of {jobs} jobs  {lab:6.1f} s  (median of {len(sweeps)}), {sum(launches) / lab:.1f} times as fast")
    print(f"--help                {help_s:6.2f} s")
    print(f"a refused config      {refusal_s:6.2f} s")


if __name__ == "__main__":
    main()
