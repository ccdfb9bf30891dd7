"""How often repeat=auto is right on real runs: a config against itself, against one 10% slower, and `make run`."""

import argparse
import contextlib
import io
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ddp_lab.analysis.compare.comparison import Comparison, Question, compare
from ddp_lab.cli.main import main as ddp_lab

PARAMETERS, DELAY_MS = 8, 1.0
JOB = ("device=cpu", f"workload.param_count={PARAMETERS}", "steps=10", "verify=false")


def sweep(path: Path, *overrides: str) -> Comparison:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if ddp_lab([*JOB, *overrides, f"hydra.sweep.dir={path}", "-m"]):
            sys.exit(output.getvalue())
    return compare(Question([path]))


def trials(title: str, folder: Path, count: int, *overrides: str) -> None:
    verdicts, changes, rounds, variations, started = Counter(), [], [], [], time.monotonic()
    for trial in range(count):
        comparison = sweep(folder / str(trial), *overrides, "repeat=auto")
        judgement = comparison.entries[1].judgements[0]
        verdicts[judgement.verdict] += 1
        changes.append(judgement.change.percent)
        rounds.append(comparison.race.rounds)
        variations.append(judgement.variation_percent)
    change, needed, variation = map(statistics.median, (changes, rounds, variations))
    print(f"{title}: {dict(verdicts)} in {time.monotonic() - started:.0f} s")
    print(f"  medians: a change of {change:+.1f}%, {needed:g} rounds, and runs that vary by {variation:.1f}%")


def make_run(folder: Path, count: int) -> None:
    """The Makefile's own command, in a fresh process each time."""
    recipe = (Path(__file__).parent.parent / "Makefile").read_text().partition("\nrun:")[2].partition("\n\n")[0]
    command = [sys.executable, *shlex.split(recipe.partition("/python")[2].replace("\\\n", ""))]
    decided = 0
    for _ in range(count):
        started = time.monotonic()
        sentence = subprocess.check_output(command, cwd=folder, text=True).splitlines()[-1]
        seconds = time.monotonic() - started
        decided += not sentence.startswith("Undecided") and seconds <= 60
        print(f"{seconds:3.0f} s  {sentence}", flush=True)
    print(f"make run: {decided} of {count} decided within a minute")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("slower", "identical", "make-run"))
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--param-mib", type=float, default=0.03, help="larger parameters make noisier runs")
    options = parser.parse_args()
    size, delay = f"workload.param_mib={options.param_mib}", f"workload.backward_delay_ms={DELAY_MS}"
    with tempfile.TemporaryDirectory() as name:
        if options.case == "make-run":
            make_run(Path(name), options.trials)
        elif options.case == "identical":
            trials("Against itself", Path(name), options.trials, size, delay, "label=a,b")
        else:
            (pilot,) = sweep(Path(name, "pilot"), size, delay, "repeat=range(9)").entries
            step_ms = statistics.median(pilot.group.values("step_time_ms_mean"))
            slower = f"{delay},{DELAY_MS + 0.1 * step_ms / PARAMETERS:.3f}"
            trials(f"10% slower than {step_ms:.1f} ms a step", Path(name), options.trials, size, slower)


if __name__ == "__main__":
    main()
