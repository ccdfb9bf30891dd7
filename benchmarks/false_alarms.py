"""Healthy jobs beside processes that take the cores in random bursts. None may get an error or a straggler."""

import collections
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SWEEPS = [
    ["workload=reducer", "workload.param_count=8", "workload.param_mib=1", "world_size=2,3,4", "seed=range(5)"],
    ["workload=sft", "world_size=2,3,4", "precision=fp32,bf16_mixed", "seed=range(3)"],
    ["workload=ulysses", "world_size=2,4", "workload.sizes_kib=[192]", "seed=range(2)"],
    ["workload=vlm", "workload.assignment=balanced", "grad_accum=2", "seed=range(3)"],
    ["--config-dir", f"{ROOT}/examples", "workload=spirals", "steps=100", "world_size=2,3,4", "seed=range(4)"],
]


def make_noise(seed: int) -> None:
    dice = random.Random(seed)
    while True:
        until = time.monotonic() + dice.uniform(0.01, 1.0)
        while time.monotonic() < until:
            pass
        time.sleep(dice.uniform(0.01, 1.0))


def main() -> int:
    for seed in range(multiprocessing.cpu_count()):
        multiprocessing.Process(target=make_noise, args=(seed,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        for sweep in SWEEPS:
            command = [sys.executable, "-m", "ddp_lab", *sweep, "device=cpu", f"output_root={folder}", "-m"]
            subprocess.run(command, stdout=subprocess.DEVNULL, timeout=1800)
        results = [json.loads(path.read_text()) for path in Path(folder).glob("*/*/result.json")]
    alarms = [(r["label"], f["message"]) for r in results for f in r["findings"] if f["kind"] != "oversubscribed"]
    print(
        f"{dict(collections.Counter(result['status'] for result in results))}, {len(alarms)} findings",
        *alarms,
        sep="\n",
    )
    return int(bool(alarms) or any(result["status"] != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
