"""How long `ddp-lab verify` takes, against running the same five updates once under torchrun. Both have two ranks."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "tests" / "fixtures" / "verify"
CASES = ("plain.py epochs batch=6", "frameworks.py trainer fp32 max_steps=5")
PR_SET_CHILD_SUBREAPER = 36


def seconds(starter: str, case: str) -> tuple[float, float]:
    """On the clock, and of all processes' CPU time."""
    script, *words = case.split()
    started, before = time.monotonic(), os.times()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *starter.split(), SCRIPTS / script, *words]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(done.stdout)
        took = time.monotonic() - started
        with suppress(ChildProcessError):
            while True:
                os.wait()
    return took, sum(os.times()[2:4]) - sum(before[2:4])


ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that orphans' CPU time counts
for case in CASES:
    once = seconds("torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29631", case)
    verified = seconds("ddp_lab verify world_size=2 device=cpu --", case)
    for what, one, other in zip(("clock", "CPU"), once, verified, strict=True):
        print(f"{case}: {what} {one:.1f} s once, {other:.1f} s verify, {other / one:.1f} times", flush=True)
