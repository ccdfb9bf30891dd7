"""Why runs of one config vary: the same job under several treatments, which take turns round by round."""

import argparse
import contextlib
import io
import os
import resource
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ddp_lab import load_runs
from ddp_lab.cli.main import main as lab
from ddp_lab.training.hooks import Hooks
from ddp_lab.workloads.reducer import Reducer

TREATMENTS = {
    "as it is": "",
    "glibc's own thresholds": "env.GLIBC_TUNABLES=glibc.malloc.perturb=0",
    "a core for each rank": "workload.pinned=true",
    "10 warm-up steps": "warmup_steps=10",
    "4 times the steps": "steps=20",
}


class Usage(Hooks):
    """What the kernel counts of rank 0's measured steps."""

    def __init__(self, ctx):
        self.ctx = ctx

    def step_end(self, step, metrics):
        usage, steps = resource.getrusage(resource.RUSAGE_SELF), self.ctx.job.steps
        if step.measured is None:
            self.before = usage
        elif step.measured == steps - 1:
            faults, preempted = usage.ru_minflt - self.before.ru_minflt, usage.ru_nivcsw - self.before.ru_nivcsw
            cpu_s = usage.ru_utime + usage.ru_stime - self.before.ru_utime - self.before.ru_stime
            self.ctx.add_metrics(faults=faults / steps, preempted=preempted / steps, cpu_ms=1e3 * cpu_s / steps)


@dataclass(frozen=True)
class Counted(Reducer):
    pinned: bool = False

    def before_joining(self, files):
        if self.pinned:
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[files.rank % len(cores)]])

    def hooks(self, ctx):
        return [*super().hooks(ctx), Usage(ctx)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=TREATMENTS, default=list(TREATMENTS))
    parser.add_argument("overrides", nargs="*", default=["workload.param_count=8"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "workload").mkdir()
        option = f"# @package _global_\ndefaults: [reducer]\nworkload: {{_target_: {Path(__file__).stem}.Counted}}"
        (folder / "workload" / "counted.yaml").write_text(option)
        (folder / Path(__file__).name).symlink_to(Path(__file__).resolve())
        job = ["--config-dir", name, "workload=counted", "device=cpu", "verify=false", *options.overrides]
        for turn in range(options.rounds):
            for index, treatment in enumerate(options.only):
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    if lab([*job, *TREATMENTS[treatment].split(), f"hydra.run.dir={folder}/runs/{index}/{turn}"]):
                        sys.exit(output.getvalue())
        print(f"{'':24}{'step ms':>9}{'varies':>8}{'CPU ms':>8}{'page faults':>16}{'preempted':>11}{'peak MiB':>10}")
        for index, treatment in enumerate(options.only):
            runs = load_runs(folder / "runs" / str(index)).runs
            step_ms, faults = runs.step_time_ms_mean, f"{runs.faults.min():.0f} to {runs.faults.max():.0f}"
            print(
                f"{treatment:24}{step_ms.median():9.1f}{statistics.stdev(step_ms) / step_ms.mean():8.1%}"
                f"{runs.cpu_ms.median():8.1f}{faults:>16}{runs.preempted.median():11.1f}"
                f"{runs.memory_peak_mib.median():10.0f}"
            )


if __name__ == "__main__":
    main()
