"""What a workload's loss is given as its model."""

from typing import Any

import torch


class Wrapper(torch.nn.Module):
    """Calls the workload's own model, which is its `.module`. DistributedDataParallel has the same form."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
