"""A rank's memory under each strategy beside the theory, and the lab's FSDP step beside a bare FSDP loop.

python benchmarks/strategies.py memory workload.model=smollm2-135m
python benchmarks/strategies.py step workload.model=qwen2.5-1.5b workload.batch_size=8 world_size=2
"""

import argparse
import contextlib
import io
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ddp_lab.cli.main import main as ddp_lab

# Bytes a parameter with AdamW under bf16_mixed: those that every rank holds, and those that the ranks share.
# DDP and FSDP keep weights, gradient and two moments in 4 bytes each. ZeRO has 2, 2, and 12 for its optimizer.
THEORY = {
    "ddp gradient_as_bucket_view=true": (16, 0),
    "fsdp": (0, 16),
    "hsdp": (8, 0),  # two ranks share each replica
    "deepspeed strategy.stage=1": (2, 14),  # it holds the whole gradient only until it has reduced it
    "deepspeed strategy.stage=2": (2, 14),
    "deepspeed strategy.stage=3": (0, 16),
}
COMMON = ("workload=sft", "precision=bf16_mixed", "workload.padding=packed", "verify=false", "hang_timeout_s=null")


def run(arguments: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The job's metrics, and rank 0's last step."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        path = Path(folder, "run")
        if ddp_lab([*COMMON, *arguments, f"hydra.run.dir={path}"]):
            raise RuntimeError(output.getvalue())
        last = (path / "metrics_rank0.jsonl").read_text().splitlines()[-1]
        return json.loads((path / "result.json").read_text())["metrics"], json.loads(last)


def memory(overrides: list[str], world_sizes: list[int], at_once: int) -> None:
    cases = [(strategy, size) for strategy in THEORY for size in world_sizes]
    jobs = [[*f"strategy={name} world_size={size} steps=1 warmup_steps=1".split(), *overrides] for name, size in cases]
    print(f"{'MiB':34} {'ranks':>5} {'theory':>8} {'model state':>11} {'ratio':>6} {'between steps':>13} {'peak':>8}")
    with ProcessPoolExecutor(at_once) as pool:
        for (strategy, size), (metrics, last) in zip(cases, pool.map(run, jobs), strict=True):
            own, shared = THEORY[strategy]
            theory, held = metrics["parameter_count"] * (own + shared / size) / 2**20, metrics["model_state_mib"]
            allocated = last.get("memory_allocated_mib", last["memory_resident_mib"])
            figures = (
                f"{theory:8.0f} {held:11.0f} {held / theory:6.3f} {allocated:13.0f} {last['memory_peak_mib']:8.0f}"
            )
            print(f"{strategy:34} {size:5} {figures}", flush=True)


def step(overrides: list[str]) -> None:
    """The two loops take turns in one process. The bare one runs without the recorder, and reads no loss or norm."""
    turns = ("--config-dir", str(Path(__file__).parent / "sft_speed"), "workload._target_=taking_turns.TakingTurns")
    metrics, _ = run(["strategy=fsdp", "steps=40", *overrides, *turns])
    steps = metrics["total_steps"] - int(dict(word.split("=", 1) for word in overrides).get("warmup_steps", 3))
    lab_ms, bare_ms = (metrics[name] / steps * 1e3 for name in ("lab_s", "bare_s"))
    print(f"A step takes {lab_ms:.1f} ms in the lab and {bare_ms:.1f} ms in a bare loop: {lab_ms / bare_ms - 1:+.2%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "step"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--world-sizes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs of `memory` run side by side")
    options = parser.parse_args()
    if options.what == "memory":
        memory(options.overrides, options.world_sizes, options.at_once)
    else:
        step(options.overrides)
