"""What one would write without the lab: the tiny reducer job of sweep_startup.py, for torchrun."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn


class Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(16, 1024) for _ in range(4))

    def forward(self, slope: float) -> torch.Tensor:
        return sum(slope * weight.sum() for weight in self.weights)


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Weights(), bucket_cap_mb=float(sys.argv[1]), gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    started = time.perf_counter()
    model(dist.get_rank() + 1.0).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, time.perf_counter() - started)
time.sleep(0.02)  # torch aborts now and then if a gloo thread still holds a tensor at exit
del model
dist.destroy_process_group()
