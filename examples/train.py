"""An ordinary DDP script with a bug that makes it hang."""

import torch
import torch.distributed as dist
from torch import nn


def evaluate(model: nn.Module) -> float:
    with torch.no_grad():
        return model(torch.randn(64, 8)).square().mean().item()


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(evaluate(model))
        dist.barrier()
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
