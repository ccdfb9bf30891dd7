"""Fine-tuning beside the peers, on the same rows, batch and precision: python benchmarks/sft_speed train.jsonl

The `bf16` work needs a GPU with 110 GB. Everything is timed by the wall clock, one contender at a time.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peers
import torch
from peers import PlainLoop, Trainer
from work import Timing, Work

from ddp_lab.cli.main import main as ddp_lab

WORKS = {
    # Trainer groups by length within 50 batches. Fewer steps would leave it more padding than it has in use.
    "bf16": Work("qwen2.5-1.5b", 32, "bf16_mixed", "cuda", world_size=1, steps=50, warmup_steps=20),
    "fp32": Work("qwen2.5-1.5b", 2, "fp32", "cuda", world_size=1, steps=20, warmup_steps=20),
    "cpu": Work("smollm2-135m", 2, "fp32", "cpu", world_size=2, steps=5, warmup_steps=2),
}
_LIGER = {"use_liger_kernel": True}
_LIGER_WITH_LOGITS = _LIGER | {"liger_kernel_config": {"fused_linear_cross_entropy": False, "cross_entropy": True}}
_COMPILE, _DYNAMIC = {"torch_compile": True}, {"ACCELERATE_DYNAMO_USE_DYNAMIC": "1"}
_GRAPHS = _COMPILE | {"torch_compile_mode": "reduce-overhead"}
_BY_LAYER = _DYNAMIC | {"ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "1"}
TRAINERS = {
    "trainer": Trainer(),
    "trainer-grouped": Trainer("grouped"),
    "trainer-grouped-liger": Trainer("grouped", arguments=_LIGER),
    "trainer-grouped-liger-logits": Trainer("grouped", arguments=_LIGER_WITH_LOGITS),
    "trainer-flattened-liger-logits": Trainer("flattened", arguments=_LIGER_WITH_LOGITS),
    "trainer-flattened-flex-liger-logits": Trainer("flattened", "flex_attention", _LIGER_WITH_LOGITS),
    "trainer-grouped-compile-layers": Trainer("grouped", arguments=_COMPILE, env=_BY_LAYER),
    "trainer-grouped-compile": Trainer("grouped", arguments=_COMPILE, env=_DYNAMIC),
    "trainer-grouped-compile-graphs": Trainer("grouped", arguments=_GRAPHS, env=_DYNAMIC, warmup_passes=3),
}
ON_REQUEST = {"trainer-flattened-flex-liger-logits"}  # it compiles for minutes, and is then no faster than on SDPA


def time_peer(peer: PlainLoop | Trainer, work: Work, batches: list[list[list[peers.Row]]]) -> Timing:
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["transformers.trainer", "ddp_lab.workloads.sft.batches"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(work.world_size, server) as ranks:
        running = [ranks.submit(peers.run_rank, peer, rank, work, own, folder) for rank, own in enumerate(batches)]
        timings = [rank.result() for rank in running]
    return dataclasses.replace(max(timings, key=lambda t: t.seconds), tokens=sum(t.tokens for t in timings))


def time_lab(work: Work, overrides: list[str]) -> tuple[Timing, dict[str, float]]:
    keys = {
        "workload._target_": "taking_turns.TakingTurns",
        "workload.model": work.model,
        "workload.tokenizer": work.tokenizer,
        "workload.dataset": work.dataset,
        "workload.batch_size": work.batch_size,
        "workload.max_seq_length": work.max_length,
        "workload.learning_rate": work.learning_rate,
        **{name: getattr(work, name) for name in ("precision", "device", "world_size", "steps", "warmup_steps")},
        "hang_timeout_s": "null",  # the recorder does not see the bare loop's turns
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        run = Path(folder, "run")
        arguments = ["experiment=sft_fast", *(f"{key}={value}" for key, value in keys.items()), f"hydra.run.dir={run}"]
        if ddp_lab(["--config-dir", str(Path(__file__).parent), *arguments, *overrides]):
            raise SystemExit(output.getvalue())
        result = json.loads((run / "result.json").read_text())
        lines = [json.loads(line) for file in run.glob("metrics_rank*") for line in file.read_text().splitlines()]
    timed = [line for line in lines if not line["warmup"]]
    metrics, tokens = result["metrics"] | {"flops": sum(s["flops"] for s in timed)}, sum(s["tokens"] for s in timed)
    return Timing(metrics["lab_s"], tokens, metrics["memory_peak_mib"] * 2**20, " ".join(result["notes"])), metrics


def compare(work: Work, contenders: dict[str, PlainLoop | Trainer], overrides: list[str]) -> None:
    lab, metrics = time_lab(work, overrides)

    def show(name: str, timing: Timing) -> None:
        assert timing.tokens == lab.tokens, f"{name} had {timing.tokens} tokens, and the lab {lab.tokens}"
        samples_per_s = work.steps * work.batch_size * work.world_size / timing.seconds
        memory = f"{timing.peak_bytes / 1e9:7.1f}" if timing.peak_bytes else " " * 7
        figures = f"{timing.seconds / work.steps * 1e3:8.1f} {samples_per_s:9.4g} {memory}"
        print(f"{name:36} {figures} {timing.seconds / lab.seconds:10.3f}  {timing.remark}", flush=True)

    achieved = metrics["flops"] / work.world_size / lab.seconds / 1e12
    rate, own_ms = metrics["matmul_tflops_per_s"], metrics["step_time_ms_mean"]
    print(f"\n{work}")
    print(f"The lab does {achieved:.4g} TFLOP/s a rank, {achieved / rate:.1%} of the {rate:.4g} in matrix products.")
    print(f"Its loop takes {lab.seconds / metrics['bare_s'] - 1:+.2%} beside a bare one; it reports {own_ms:.1f} ms.")
    print(f"{'':36} {'ms/step':>8} {'samples/s':>9} {'peak GB':>7} {'lab, times':>10}")
    show("lab", lab)
    show("bare loop, the lab's step", Timing(metrics["bare_s"], lab.tokens, None))
    batches = peers.load_batches(work)
    for name, peer in contenders.items():
        try:
            timing = time_peer(peer, work, batches)
        except Exception as error:
            print(f"{name:36} does not run: {type(error).__name__}: {str(error).strip()[:200]!r}", flush=True)
        else:
            show(name, timing)


def main() -> None:
    parser = argparse.ArgumentParser("python benchmarks/sft_speed", description=__doc__)
    parser.add_argument("dataset", help="GSM8K's training rows, as a file")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", nargs="+", choices=WORKS, help="by default the GPU's if there is one, else cpu")
    parser.add_argument("--peers", nargs="*", choices=["plain", *TRAINERS], help="by default plain, and most for bf16")
    parser.add_argument("--model", help="another of the shapes of workload=sft")
    parser.add_argument("--steps", type=int, help="timed steps")
    parser.add_argument("--lab", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of experiment=sft_fast")
    options = parser.parse_args()
    changes = {name: value for name, value in vars(options).items() if value and name in Work.__dataclass_fields__}
    known = {"plain": PlainLoop(), **TRAINERS}
    for name in options.work or (["bf16", "fp32"] if torch.cuda.is_available() else ["cpu"]):
        usual = [peer for peer in known if peer not in ON_REQUEST] if name == "bf16" else ["plain"]
        chosen = usual if options.peers is None else options.peers
        compare(dataclasses.replace(WORKS[name], **changes), {peer: known[peer] for peer in chosen}, options.lab)


if __name__ == "__main__":
    main()
