"""A plain DDP script that times its own steps. recorder_overhead.py runs it with and without the recorder.

It waits for its turn before each round of steps, so that two copies can take turns on one machine.
"""

import json
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

address, device_name, width, batch_size, steps = sys.argv[1:3] + [int(word) for word in sys.argv[3:]]
device = torch.device(device_name)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
layers = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(12)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
rows = torch.randn(batch_size * steps * dist.get_world_size(), 1)
sampler = DistributedSampler(TensorDataset(rows))
loader = DataLoader(rows, batch_size=batch_size, sampler=sampler)
pattern = torch.randn(width, device=device)

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(address)
    epoch = 0
    while connection.recv(1):
        sampler.set_epoch(epoch := epoch + 1)
        dist.barrier()
        started = time.perf_counter()
        for batch in loader:
            inputs = batch.to(device) * pattern
            loss = (model(inputs) - inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        last_loss = loss.item()  # also waits for a GPU
        step_ms = (time.perf_counter() - started) / steps * 1e3
        connection.sendall(json.dumps([int(os.environ["RANK"]), step_ms, last_loss]).encode())
del model
dist.destroy_process_group()
