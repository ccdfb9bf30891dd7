"""What `tune` predicts and chooses, beside a separate sweep over every bucket size."""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from ddp_lab import Batch, TrainingWorkload
from ddp_lab.cli.main import main as lab
from ddp_lab.workloads.huggingface.names import decoder_shape

LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 128kb latency 100ms"  # both ways share it
LLAMA = decoder_shape("llama", layers=2, width=256, mlp=768, heads=4, kv_heads=2, vocabulary=512)


class ConvNet(TrainingWorkload):
    """As in most such networks, the late layers hold the weights and the early ones take the time."""

    def build_model(self, ctx):
        from torch import nn

        layers, width = [], 3
        for wider in (32, 64, 128, 256):
            layers += [nn.Conv2d(width, wider, 3, 2, 1), nn.ReLU(), nn.Conv2d(wider, wider, 3, 1, 1), nn.ReLU()]
            width = wider
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100))

    def build_optimizer(self, ctx, model):
        import torch

        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def batches(self, ctx):
        import torch

        while True:
            yield Batch((torch.randn(4, 3, 64, 64), torch.randint(100, (4,))), samples=4)

    def loss(self, model, data):
        import torch

        return torch.nn.functional.cross_entropy(model(data[0]), data[1])


def job(name: str, folder: Path) -> list[str]:
    (folder / "config.json").write_text(json.dumps(LLAMA))
    (folder / "workload").mkdir()
    (folder / "workload" / "convnet.yaml").write_text(f"_target_: {Path(__file__).stem}.ConvNet")
    (folder / Path(__file__).name).symlink_to(Path(__file__).resolve())
    keys = {
        "reducer": "workload=reducer workload.param_count=32 workload.param_mib=0.5 workload.backward_delay_ms=0.5",
        "sft": f"workload=sft workload.model={folder}/config.json workload.batch_size=1 workload.max_seq_length=256",
        "convnet": f"workload=convnet --config-dir {folder}",
    }
    return [*keys[name].split(), "device=cpu", "steps=8", "verify=false"]


def run(*arguments: object) -> None:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = lab(list(map(str, arguments)))
    if status:
        sys.exit(f"{output.getvalue()[-2000:]}\nexited with {status}")


def measure(name: str, folder: Path, tune_repeats: int, sweep_repeats: int) -> None:
    keys = job(name, folder)
    run("tune", *keys, f"hydra.run.dir={folder}/tune", "--repeats", tune_repeats)
    tuning = json.loads((folder / "tune" / "tuning.json").read_text())
    sizes = sorted(tuning["sizes"], key=lambda size: -len(size["bucket_bytes"]))
    caps = ",".join(json.dumps(size["bucket_cap_mb"]) for size in sizes)
    run(*keys, f"bucket_cap_mb={caps}", f"repeat=range({sweep_repeats})", f"hydra.sweep.dir={folder}/sweep", "-m")
    times = defaultdict(list)
    for path in (folder / "sweep").glob("*/result.json"):
        cap = json.loads(path.with_name("job.json").read_text())["bucket_cap_mb"]
        times[cap].append(json.loads(path.read_text())["metrics"]["step_time_ms_median"])
    swept = {cap: statistics.median(values) for cap, values in times.items()}

    print(f"{name}\n  bucket_cap_mb  buckets  predicted ms  swept ms    error")
    errors = []
    for size in sizes:
        cap, count = size["bucket_cap_mb"], len(size["bucket_bytes"])
        error = 100 * (size["predicted_ms"] / swept[cap] - 1)
        print(f"  {json.dumps(cap):>13}  {count:7}  {size['predicted_ms']:12.1f}  {swept[cap]:8.1f}  {error:+6.1f}%")
        if count > 1:  # the probe ran with one
            errors.append(abs(error))
    chosen, best = swept[tuning["bucket_cap_mb"]], min(swept.values())
    print(f"  error on {len(errors)} untried sizes: median {statistics.median(errors):.1f}%, most {max(errors):.1f}%")
    print(
        f"  chose {json.dumps(tuning['bucket_cap_mb'])} ({tuning['verdict']}): {100 * (chosen / best - 1):.1f}% from "
        f"the sweep's best, where the default is {100 * (swept[None] / best - 1):.1f}%"
    )
    if sweep_repeats > 1:
        noise = statistics.median(statistics.stdev(values) / statistics.fmean(values) for values in times.values())
        print(f"  runs of one size vary by {100 * noise:.1f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=("reducer", "sft", "convnet"), help="convnet runs over a link of 1 Gbit/s")
    parser.add_argument("--tune-repeats", type=int, default=5)
    parser.add_argument("--sweep-repeats", type=int, default=4)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the runs")
    parser.add_argument("--on-link", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.workload == "convnet" and not options.on_link:
        namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{LINK} && exec "$@"', "sh"]
        environment = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        sys.exit(subprocess.call([*namespace, sys.executable, *sys.argv, "--on-link"], env=environment))
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).absolute()
        folder.mkdir(exist_ok=True, parents=True)
        measure(options.workload, folder, options.tune_repeats, options.sweep_repeats)


if __name__ == "__main__":
    main()
