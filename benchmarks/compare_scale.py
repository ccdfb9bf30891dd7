"""How long `ddp-lab compare` takes on 1,000 runs, beside pandas reading the same folders with `load_runs`."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMPARE = "import sys; from ddp_lab.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
LOAD = "import sys, ddp_lab; ddp_lab.load_runs(sys.argv[1])"


def multiply(model: Path, sweep: Path, runs: int, repeats: int) -> None:
    """Whole copies of a real run, each with its own config and throughput."""
    job, result = (json.loads((model / name).read_text()) for name in ("job.json", "result.json"))
    rate, dice = result["metrics"]["samples_per_s"], random.Random(0)
    for number in range(runs):
        folder = shutil.copytree(model, sweep / str(number))
        job |= {"bucket_cap_mb": 1 + number // repeats, "repeat": number % repeats}
        result["metrics"]["samples_per_s"] = rate * dice.gauss(1, 0.03)
        (folder / "job.json").write_text(json.dumps(job, indent=2))
        (folder / "result.json").write_text(json.dumps(result, indent=2))


def seconds(code: str, *arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model")
        job = ("device=cpu", "workload.param_count=4", "workload.param_mib=0.1", f"steps={options.steps}")
        seconds(COMPARE, *job, f"hydra.run.dir={model}")
        for repeats in (options.runs // 2, 5, 1):
            sweep = Path(name, "sweep")
            multiply(model, sweep, options.runs, repeats)
            ours, load = statistics.median(seconds(COMPARE, "compare", sweep) for _ in range(3)), seconds(LOAD, sweep)
            print(
                f"{options.runs // repeats:5} groups of {repeats:3}: compare {ours:.2f} s without torch, "
                f"load_runs {load:.2f} s ({load / ours:.1f} times as long)"
            )
            shutil.rmtree(sweep)


if __name__ == "__main__":
    main()
