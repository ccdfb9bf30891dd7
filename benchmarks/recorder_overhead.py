"""What recording costs a plain DDP script's step. Run it as: python -m ddp_lab watch -- benchmarks/recorder_overhead.py

Two processes running the same bare script differ by several percent, which would drown the answer. So
one process takes turns, in short rounds of random order, between the recorder and torch exactly as
it was before the recorder came. The heartbeat, the agents and the supervisor run through both, so
their CPU time is measured apart.
"""

import argparse
import random
import statistics
import threading
import time
from contextlib import nullcontext

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ddp_lab.recorder import patches

SIZES = {"cpu": (384, 200), "cuda": (2048, 8192)}  # width, and the batch to begin with
STEP_MS = 52  # the batch is fitted to this, since the shorter the step, the larger the recorder's share
STEPS_A_ROUND, WARM_UP_STEPS = 4, 70
ROUNDS_A_FIT = 50  # a shared host's speed drifts by a fifth within minutes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=300, help="of each kind")
rounds = parser.parse_args().rounds
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
width, batch_size = SIZES[device.type]
layers = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(12)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
pattern = torch.randn(width, device=device)
torch.manual_seed(dist.get_rank())
batches = iter(DataLoader(range(10**9), collate_fn=lambda _row: torch.randn(batch_size, 1)))


def step_ms(model: nn.Module, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        inputs = next(batches).to(device) * pattern
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # waits for a GPU
    return (time.perf_counter() - started) / steps * 1e3


def fitted(batch_size: int, times_ms: list[float]) -> int:
    measured = torch.tensor(statistics.median(times_ms), device=device)
    dist.all_reduce(measured, dist.ReduceOp.MAX)
    return max(1, round(batch_size * STEP_MS / measured.item()))


def background_s() -> float:
    """The CPU time of this rank's heartbeat, its agent and the supervisor."""
    agent, _server, supervisor = psutil.Process().parents()[:3]
    heart = next(thread for thread in threading.enumerate() if "heartbeat" in thread.name)
    others = sum(sum(process.cpu_times()[:2]) for process in (agent, supervisor))
    return others + time.clock_gettime(time.pthread_getcpuclockid(heart.ident))


step_ms(model, WARM_UP_STEPS)
for _ in range(6):
    batch_size = fitted(batch_size, [step_ms(model, 2) for _ in range(7)])
order, bare, recorded = random.Random(0), [], []
started, background_before = time.perf_counter(), background_s()
for _ in range(rounds):
    for times in order.sample([bare, recorded], 2):
        with patches.removed() if times is bare else nullcontext():
            step_ms(model, 1)  # the switch empties Python's and torch's look-up caches
            times.append(step_ms(model, STEPS_A_ROUND))
    if len(bare) % ROUNDS_A_FIT == 0:
        batch_size = fitted(batch_size, bare[-ROUNDS_A_FIT:])
background = (background_s() - background_before) / (time.perf_counter() - started)

if dist.get_rank() == 0:
    ratios = [with_it / without - 1 for with_it, without in zip(recorded, bare, strict=True)]
    medians = sorted(statistics.median(order.choices(ratios, k=rounds)) for _ in range(1000))
    print(f"{dist.get_world_size()} ranks on {device.type}, step {statistics.median(bare):.1f} ms")
    print(f"recorded: {statistics.median(ratios):+.2%} (95% interval {medians[25]:+.2%} to {medians[-25]:+.2%})")
    print(f"heartbeat, agent and supervisor: {background:.2%} of one core")
del model
dist.destroy_process_group()
