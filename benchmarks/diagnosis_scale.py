"""How long `ddp-lab diagnose` takes on synthetic journals of more and more ranks, and how much memory."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ddp_lab.core.runs import events
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.journal import JournalFiles, JournalWriter, form_of
from ddp_lab.core.runs.records import Ending

BUCKETS, PARAMETERS = 5, 100


def write_rank(folder: Path, rank: int, ranks: int, steps: int, first_step: int = 0) -> None:
    """The last rank is slow throughout, and stalls in the end."""
    journal, dice, is_culprit = JournalWriter(JournalFiles(folder, rank, 1)), random.Random(rank), rank == ranks - 1
    journal.fact(events.Process(0.0, f"host{rank // 8}", 1, True))
    journal.fact(events.Joining(0.0, ranks, "host0:1", None))
    journal.fact(events.Joined(0.0))
    journal.fact(events.Group("0", None))
    journal.fact(events.Layout(1, [f"layers.{index}.weight" for index in range(PARAMETERS)], [], True))
    seq, form = 0, form_of("0", "all_reduce", "6553600", "float32", "sum", "gradient", "train.py:58", None)
    for step in range(first_step, steps):
        for bucket in range(BUCKETS):
            seq = journal.issue(form, step)
            journal.done(form, seq, 50 + 10 * bucket + dice.random() + 80 * is_culprit)
        journal.step(
            events.StepEnd(time.time(), step, 200, 1, 50, 140, 1, 0, 0, 900, 1, "0", 4096, dice.getrandbits(32), None)
        )
        if step % 8 == 0:
            journal.event(
                events.Digest(time.time(), step, "0", seq, 1, 1, f"{step:08x}" * PARAMETERS, [0.1], False, None)
            )
    if not is_culprit:
        seq = journal.issue(form, steps)
    journal.heartbeat(events.Heartbeat(time.time(), 1, 60.0, steps, "backward", False, {"0": seq}, False))
    journal.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024, 2048])
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as name:
            folder = RunFolder(Path(name))
            folder.write_job({"world_size": ranks})
            folder.write_ending(Ending(0.0, "hung"))
            for rank in range(ranks):
                write_rank(folder.path, rank, ranks, options.steps)
            size = sum(path.stat().st_size for path in folder.path.glob("journal/*"))
            started, command = time.perf_counter(), [sys.executable, "-m", "ddp_lab", "diagnose", name, "--format=json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                findings = json.load(process.stdout)["findings"]
                peak_mib = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
            seconds, found = time.perf_counter() - started, [(f["kind"], f["ranks"]) for f in findings]
        print(f"{ranks:5} ranks, {size / 2**20:4.0f} MiB of journals: {seconds:5.2f} s, {peak_mib:4.0f} MiB, {found}")


if __name__ == "__main__":
    main()
