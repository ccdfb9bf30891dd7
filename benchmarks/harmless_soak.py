"""Do watched jobs end with the weights of an unwatched one, whatever befalls the lab? Needs root, for a small disk.

python benchmarks/harmless_soak.py [--jobs 200] [--seed 0] [--parallel 3]
"""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

JOB = """
import hashlib, os, pathlib, time
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
    torch.manual_seed(rank)
    pathlib.Path(f"up{rank}").write_text(str(os.getpid()))
    for step in range(60):
        model(torch.randn(4, 16)).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()
        print("step", step)
        time.sleep(0.05)
    digest = hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode()).hexdigest()
    dist.barrier()
    pathlib.Path(f"weights{rank}").write_text(digest)
    del model
    dist.destroy_process_group()

if "RANK" in os.environ:
    train(int(os.environ["RANK"]))
else:
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""
TRAINING_S = 3.0
FORMS = ("script", "command", "by_hand")
MISHAPS = ("kill the monitor", "stop the monitor", "kill all of the lab", "remove the folder", "fill the disk")


def launch(form: str | None, folder: Path) -> list[subprocess.Popen[bytes]]:
    """Without a form, the job is not watched."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    (folder / "job.py").write_text(JOB)
    lab = ["-m", "ddp_lab", "watch", "hydra.run.dir=disk/run", "--", *([sys.executable] if form == "command" else [])]
    ranks = [{"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"] if form == "by_hand" else [{}]
    with (folder / "disk" / "stderr").open("w") as errors:
        return [
            subprocess.Popen(
                [sys.executable, *(lab if form else []), "job.py"],
                cwd=folder,
                env={**os.environ, **group, **rank, "OMP_NUM_THREADS": "1"},
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            for rank in ranks
        ]


def lab_processes(folder: Path) -> list[psutil.Process]:
    here = [
        each for each in psutil.process_iter(["cwd", "cmdline"]) if (each.info["cwd"] or "").startswith(str(folder))
    ]
    return [each for each in here if any("ddp_lab" in word for word in each.info["cmdline"])]


def strike(mishap: str, folder: Path) -> None:
    if mishap == "remove the folder":
        shutil.rmtree(folder / "disk" / "run", ignore_errors=True)
    elif mishap == "fill the disk":
        with contextlib.suppress(OSError), (folder / "disk" / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
    else:
        for process in lab_processes(folder):
            is_monitor = "watch" in process.info["cmdline"] and process.info["cwd"] == str(folder)
            if is_monitor or mishap == "kill all of the lab":
                process.send_signal(signal.SIGSTOP if mishap == "stop the monitor" else signal.SIGKILL)


def run(form: str | None, mishap: str | None = None, after_s: float = 0.0) -> list[str | None]:
    """Each rank's hash of its final weights."""
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + 180
        (folder / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "soak", folder / "disk"], check=True)
        processes = launch(form, folder)

        def wait_for(stem: str) -> list[str | None]:
            paths = [folder / f"{stem}{rank}" for rank in range(2)]
            while not all(path.exists() and path.read_text() for path in paths) and time.monotonic() < deadline:
                time.sleep(0.05)
            return [path.read_text() if path.exists() else None for path in paths]

        try:
            wait_for("up")
            time.sleep(after_s)
            if mishap:
                strike(mishap, folder)
            return wait_for("weights")
        finally:
            for process in (*processes, *lab_processes(folder)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for process in processes:
                process.wait()
            subprocess.run(["umount", "--lazy", folder / "disk"], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--jobs", 200), ("--seed", 0), ("--parallel", 3)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    draw, expected = random.Random(options.seed), run(None)
    assert None not in expected
    trials = [(draw.choice(FORMS), draw.choice(MISHAPS), draw.uniform(0, TRAINING_S)) for _ in range(options.jobs)]
    tally: dict[tuple[str, str], list[bool]] = collections.defaultdict(list)
    with ThreadPoolExecutor(options.parallel) as pool:
        for trial, weights in zip(trials, pool.map(lambda trial: run(*trial), trials), strict=True):
            tally[trial[:2]].append(weights == expected)
            if weights != expected:
                print("harmed:", trial, flush=True)
    for (form, mishap), outcomes in sorted(tally.items()):
        print(f"{form:8} {mishap:20} {sum(outcomes)} of {len(outcomes)}")
    unharmed = sum(map(sum, tally.values()))
    print(f"{unharmed} of {options.jobs} jobs ended with the weights of the unwatched one")
    return int(unharmed < options.jobs)


if __name__ == "__main__":
    sys.exit(main())
