"""backend=mpi beside bare mpi4py and gloo: an all-reduce, and the default reducer's DDP step.

The all-reduces take turns in one job, in short rounds of random order. The DDP steps are alternating jobs.
Further arguments go to the lab, as mpirun.program=mpirun.mpich.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ddp_lab import Context, Workload

SIZES_MIB = (1, 4, 25, 100)


@dataclass
class Race(Workload):
    def run(self, ctx: Context) -> None:
        import torch
        import torch.distributed as dist
        from mpi4py import MPI

        from ddp_lab.recorder import patches

        class Thinnest(dist.ProcessGroup):
            """Only the bare call: what it takes beyond that is torch's own dist.all_reduce."""

            def allreduce(self, _tensors: object, _options: object) -> None:
                MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)

        thinnest = Thinnest(ctx.rank, ctx.world_size)
        gloo, order, rows = dist.new_group(backend="gloo"), random.Random(0), []
        for mib in SIZES_MIB:
            tensor, calls = torch.zeros(mib * 2**18), max(1, 40 // mib)
            array = tensor.numpy()
            contenders = {
                "bare": lambda array=array: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),
                "mpi": lambda tensor=tensor: dist.all_reduce(tensor),
                "unrecorded": lambda tensor=tensor: dist.all_reduce(tensor),
                "thinnest": lambda tensor=tensor: dist.all_reduce(tensor, group=thinnest),
                "gloo": lambda tensor=tensor: dist.all_reduce(tensor, group=gloo),
            }
            times: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(ctx.job.steps):
                for name in order.sample(list(contenders), len(contenders)):
                    with patches.removed() if name == "unrecorded" else nullcontext():
                        contenders[name]()  # brings the ranks into step
                        started = time.perf_counter()
                        for _ in range(calls):
                            contenders[name]()
                        times[name].append((time.perf_counter() - started) / calls * 1e6)
            row = {"mib": mib} | {f"{name}_us": statistics.median(times[name]) for name in ("bare", "mpi", "gloo")}
            for one, other in (("mpi", "bare"), ("unrecorded", "bare"), ("thinnest", "bare"), ("gloo", "mpi")):
                row[f"{one}/{other}"] = statistics.median(a / b for a, b in zip(times[one], times[other], strict=True))
            rows.append(row)
        ctx.add_table("all_reduce", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="of each all-reduce; 0 for none")
    parser.add_argument("--jobs", type=int, default=5, help="of the reducer on each backend; 0 for none")
    options, overrides = parser.parse_known_args()
    lab = [sys.executable, "-m", "ddp_lab", "launcher=mpirun", "device=cpu", *overrides]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.rounds:
            (folder / "workload").mkdir()
            (folder / "workload/race.yaml").write_text(f"_target_: {Path(__file__).stem}.Race\n")
            race = ["workload=race", "backend=mpi", f"steps={options.rounds}", f"output_root={folder}"]
            subprocess.run([*lab, *race, "--config-dir", name], cwd=Path(__file__).parent, check=True)
        steps: dict[str, list[float]] = {"mpi": [], "gloo": []}
        for job in range(options.jobs):
            for backend in sorted(steps, reverse=job % 2 == 1):
                run = folder / f"{backend}{job}"
                subprocess.run([*lab, f"backend={backend}", f"hydra.run.dir={run}"], capture_output=True, check=True)
                steps[backend].append(json.loads((run / "result.json").read_text())["metrics"]["step_time_ms_median"])
    if options.jobs:
        for backend, times in steps.items():
            print(
                f"reducer on {backend}: {statistics.median(times):.1f} ms a step ({min(times):.1f} to {max(times):.1f})"
            )
        print(f"mpi/gloo: {statistics.median(steps['mpi']) / statistics.median(steps['gloo']):.3f}")


if __name__ == "__main__":
    main()
