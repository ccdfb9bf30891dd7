"""What recording costs a step of FSDP with Qwen2.5-1.5B's shape, on GPUs.

    python -m ddp_lab watch world_size=2 -- benchmarks/recorder_fsdp.py
    python -m ddp_lab watch world_size=1 -- benchmarks/recorder_fsdp.py --fake-peer

Steps take turns in random order between the recorder and torch as it was before the recorder came. Two ranks that
share a GPU talk through sockets, whose time and noise drown the answer. With --fake-peer the process is one rank of
two, and gives only its own shards to an NCCL group of one. So the host does all that it would do with a real peer,
and the step is as short as it can be. The recorder's work is the host's, so it shows only as far as the GPU waits for
the host, which it does with a small batch.
"""

import argparse
import random
import statistics
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch.distributed.fsdp import fully_shard
from transformers import Qwen2Config, Qwen2ForCausalLM

from ddp_lab.recorder import patches

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 2}
WARM_UP_STEPS = 12  # in which the recorder times every wait


class WithoutPeer:
    """In the place of FSDP's all-gather and reduce-scatter."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False, op=None):
        if op is None:
            own, peers = output_tensor.chunk(2)
            peers.copy_(input_tensor)  # left unwritten, it may hold NaN, which the recorder would investigate
            return dist.all_gather_into_tensor(own, input_tensor, alone, async_op)
        return dist.reduce_scatter_tensor(output_tensor, input_tensor[: len(output_tensor)], op, alone, async_op)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=30, help="steps of each kind")
parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 12], help="of 1,024 tokens, in a rank's batch")
parser.add_argument("--fake-peer", action="store_true")
options = parser.parse_args()
if options.fake_peer:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    alone = dist.new_group([0], backend="nccl")
else:
    dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
torch.manual_seed(0)
with torch.device("cuda"):
    model = Qwen2ForCausalLM(Qwen2Config(**SHAPE, **HEADS, tie_word_embeddings=True, use_cache=False)).bfloat16()
mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
    if options.fake_peer:
        module.set_custom_all_gather(WithoutPeer())
        module.set_custom_reduce_scatter(WithoutPeer())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
torch.manual_seed(dist.get_rank())


def step_ms(rows: int) -> float:
    started = time.perf_counter()
    tokens = torch.randint(SHAPE["vocab_size"], (rows, 1024), device="cuda")
    model(input_ids=tokens, labels=tokens).loss.backward()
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
                step_ms(1)  # the switch empties Python's and torch's look-up caches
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
