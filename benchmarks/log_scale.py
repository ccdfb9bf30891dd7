"""How long `ddp-lab diagnose` takes on longer and longer logs, and how much memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAILURE = Path(__file__).parents[1] / "tests" / "fixtures" / "logs" / "torchrun_exception.txt"
STEP = "2026-01-02 03:04:05 INFO step {0} | loss {1:.4f} | lr 3.0e-04 | 12,345 tokens/s | memory 41.2 GiB\n"
BAR = "\r\x1b[32m{2:3d}%|#####     | {0}/900000 [10:01<59:03,  1.52it/s]\x1b[0m"
CAUGHT = 'Traceback (most recent call last):\n  File "data.py", line 9, in load\n    read()\nOSError: retrying\n'
FILLERS = {"training": STEP + BAR, "tracebacks": STEP + CAUGHT}  # the second is the worst case


def write_log(path: Path, filler: str, mebibytes: int) -> None:
    block = "".join(filler.format(step, 1 / (step + 1), step % 100) for step in range(5000)).encode()
    with path.open("wb") as file:
        while file.tell() < mebibytes * 2**20:
            file.write(block)
        file.write(b"\n" + FAILURE.read_bytes())


def measure(path: Path) -> str:
    started = time.monotonic()
    command = [sys.executable, "-m", "ddp_lab", "diagnose", str(path), "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        blamed = json.load(process.stdout)["findings"][0]["ranks"]
        usage = os.wait4(process.pid, 0)[2]
    assert blamed == [1], blamed
    wall_s, cpu_s = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    return f"{wall_s:5.1f} s  {cpu_s:5.1f} s of CPU  {usage.ru_maxrss / 1024:4.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[64, 256, 1024])
    parser.add_argument("--fillers", nargs="+", choices=FILLERS, default=list(FILLERS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.fillers:
            for size in options.mebibytes:
                write_log(path := Path(folder, "job.log"), FILLERS[name], size)
                print(f"{name:10} {size:5} MiB  {measure(path)}", flush=True)


if __name__ == "__main__":
    main()
