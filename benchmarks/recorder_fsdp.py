"""What recording costs a step of FSDP with Qwen2.5-1.5B's shape, on GPUs.

    python -m ddp_lab watch world_size=2 -- benchmarks/recorder_fsdp.py
    python -m ddp_lab watch world_size=1 -- benchmarks/recorder_fsdp.py --fake-peer

Steps take turns in random order between the recorder and torch as it was before the recorder came. Two ranks that
share a GPU talk through sockets, whose time and noise drown the answer. With --fake-peer the process is one rank of
two whose collectives take no time, so the step is as short as it can be. The recorder's work is the host's, so it
shows only as far as the GPU waits for the host, which it does with a small batch.
"""

import argparse
import random
import statistics
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Qwen2Config, Qwen2ForCausalLM

from ddp_lab.recorder import patches

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 2}
WARM_UP_STEPS = 12  # in which the recorder times every wait

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=30, help="steps of each kind")
parser.add_argument("--rows", type=int, nargs="+", default=[8, 12], help="of 1,024 tokens, in a rank's batch")
parser.add_argument("--fake-peer", action="store_true")
options = parser.parse_args()
if options.fake_peer:
    del torch._C._distributed_c10d.FakeWork.wait  # the inherited one shows the recorder that a work has ended
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
else:
    dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
torch.manual_seed(0)
with torch.device("cuda"):
    model = Qwen2ForCausalLM(Qwen2Config(**SHAPE, **HEADS, tie_word_embeddings=True, use_cache=False)).bfloat16()
mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
torch.manual_seed(dist.get_rank())


def step_ms(rows: int) -> float:
    started = time.perf_counter()
    tokens = torch.randint(SHAPE["vocab_size"], (rows, 1024), device="cuda")
    model(input_ids=tokens, labels=tokens).loss.backward()
    if options.fake_peer:  # its reduce-scatters leave their results unwritten
        optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def measure(rows: int) -> None:
    step_ms(rows)
    order, bare, recorded = random.Random(0), [], []
    for _ in range(options.rounds):
        for times in order.sample([bare, recorded], 2):
            with patches.removed() if times is bare else nullcontext():
                times.append(step_ms(rows))
    ratios = [with_it / without - 1 for with_it, without in zip(recorded, bare, strict=True)]
    medians = sorted(statistics.median(order.choices(ratios, k=options.rounds)) for _ in range(1000))
    if dist.get_rank() == 0:
        cost = f"{statistics.median(ratios):+.2%} (95% interval {medians[25]:+.2%} to {medians[-25]:+.2%})"
        print(f"{rows} rows: step {statistics.median(bare):.1f} ms, recorded {cost}", flush=True)


for _ in range(WARM_UP_STEPS):
    step_ms(1)
for rows in options.rows:
    measure(rows)
dist.destroy_process_group()
