"""The same script under torchrun and under `ddp-lab watch`, taking turns in short rounds.

Two processes differ by a percent or so through their memory layout alone, so several pairs are
started. The recorded side's time includes its keepers and its supervisor, which share the cores.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = str(Path(__file__).resolve().with_name("timed_training.py"))
SIZES = {"cpu": ("384", "192"), "cuda": ("2048", "8192")}  # width and batch, for a step of a little over 50 ms
STEPS_A_ROUND, WARM_UP_ROUNDS = 8, 3


class Side:
    def __init__(self, launcher: list[str], address: str, device: str, ranks: int) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            listener.settimeout(120)
            command = [sys.executable, "-m", *launcher, SCRIPT, address, device, *SIZES[device], str(STEPS_A_ROUND)]
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            self._process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            self._ranks = [listener.accept()[0] for _ in range(ranks)]

    def round(self) -> tuple[float, float]:
        """Rank 0's time a step, and its last loss."""
        for rank in self._ranks:
            rank.sendall(b".")
        _, step_ms, loss = min(json.loads(rank.recv(256)) for rank in self._ranks)
        return step_ms, loss

    def finish(self) -> None:
        for rank in self._ranks:
            rank.close()
        output = self._process.communicate(timeout=60)[1]
        if self._process.returncode or "stops recording" in output:
            sys.exit(output)


def measure_pair(device: str, ranks: int, rounds: int) -> tuple[float, float]:
    """The bare step's time, and the median ratio of the recorded one to it."""
    with tempfile.TemporaryDirectory() as folder:
        torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        watch = ["ddp_lab", "watch", f"world_size={ranks}", f"output_root={folder}", "--"]
        sides = [Side(torchrun, f"{folder}/bare", device, ranks), Side(watch, f"{folder}/watched", device, ranks)]
        times = []
        for number in range(WARM_UP_ROUNDS + rounds):
            results = {side: side.round() for side in (sides if number % 2 else sides[::-1])}
            (bare_ms, bare_loss), (watched_ms, watched_loss) = (results[side] for side in sides)
            if device == "cpu" and bare_loss != watched_loss:
                sys.exit(f"the losses differ: {bare_loss} and {watched_loss}")
            times.append((bare_ms, watched_ms / bare_ms))
        for side in sides:
            side.finish()
    bare, ratios = zip(*times[WARM_UP_ROUNDS:], strict=True)
    return statistics.median(bare), statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    ratios = []
    for _ in range(options.pairs):
        bare_ms, ratio = measure_pair(options.device, options.ranks, options.rounds)
        ratios.append(ratio)
        print(f"bare step {bare_ms:.1f} ms, recorded {ratio - 1:+.2%}", flush=True)
    print(f"mean of {len(ratios)} pairs: {statistics.fmean(ratios) - 1:+.2%}")


if __name__ == "__main__":
    main()
