"""How often `compare` is wrong on real runs: a config against itself, and against one that is 20% slower.

Each trial is one sweep of four groups: the config and the slower one, each under two labels. That gives two
comparisons of each kind, and no run is in two comparisons of the same kind.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from ddp_lab.analysis.compare.comparison import Judgement, Question, compare
from ddp_lab.cli.main import main as ddp_lab

PARAMETERS, DELAY_MS, REPEATS = 8, 1.0, 5
JOB = ("device=cpu", f"workload.param_count={PARAMETERS}", "steps=10", "verify=false")


def sweep(path: Path, param_mib: float, delays_ms: list[float], labels: str) -> dict[tuple[float, str], list[Path]]:
    """The folders of each group."""
    swept = (
        f"repeat=range({REPEATS})",
        f"workload.backward_delay_ms={','.join(map(str, delays_ms))}",
        f"label={labels}",
    )
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if ddp_lab([*JOB, f"workload.param_mib={param_mib}", *swept, f"hydra.sweep.dir={path}", "-m"]):
            raise SystemExit(output.getvalue())
    groups = [entry.group for entry in compare(Question([path])).entries]
    return {
        (float(group.config["workload.backward_delay_ms"]), group.config["label"]): [r.folder.path for r in group.runs]
        for group in groups
    }


def judge(before: list[Path], after: list[Path]) -> tuple[Judgement, float]:
    """With how much the runs of the less steady side vary."""
    entries = compare(Question(after, baseline=before)).entries
    variations = (entry.judgements[0].variation_percent for entry in entries)
    return entries[1].judgements[0], max(variations)


def summarise(title: str, results: list[tuple[Judgement, float]]) -> None:
    change = statistics.median(judgement.change.percent for judgement, _ in results)
    variation = statistics.median(variation for _, variation in results)
    print(f"{title}: the median change is {change:+.1f}%, and the less steady side varies by {variation:.1f}%")
    for name, chosen in (("all", results), ("varying by at most 5%", [pair for pair in results if pair[1] <= 5])):
        print(f"  {name}: {len(chosen)} comparisons, {dict(Counter(judgement.verdict for judgement, _ in chosen))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=220, help="no trial begins that would end after this")
    parser.add_argument("--param-mib", type=float, default=0.03, help="larger parameters make noisier runs")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    unchanged, slowed, trial_s = [], [], 0.0
    with tempfile.TemporaryDirectory() as name:
        pilot = sweep(Path(name, "pilot"), options.param_mib, [DELAY_MS], "a")[DELAY_MS, "a"]
        step_ms = statistics.median(compare(Question(pilot)).entries[0].group.values("step_time_ms_mean"))
        slow_ms = round(DELAY_MS + 0.2 * step_ms / PARAMETERS, 3)
        while time.monotonic() + trial_s < deadline or not slowed:
            started = time.monotonic()
            runs = sweep(Path(name, str(len(slowed))), options.param_mib, [DELAY_MS, slow_ms], "a,b")
            unchanged += [judge(runs[delay, "a"], runs[delay, "b"]) for delay in (DELAY_MS, slow_ms)]
            slowed += [judge(runs[DELAY_MS, label], runs[slow_ms, label]) for label in "ab"]
            trial_s = time.monotonic() - started
    print(f"{REPEATS} repeats a side, {step_ms:.1f} ms a step, {2 * REPEATS * len(slowed)} runs")
    summarise("Against itself", unchanged)
    summarise("20% slower", slowed)


if __name__ == "__main__":
    main()
