"""What a workload's loss is given as its model."""

from typing import Any

import torch

from ddp_lab.distributed.nested import map_tensors


class Wrapper(torch.nn.Module):
    """Calls the workload's own model, which is its `.module`. DistributedDataParallel has the same form."""

    def __init__(self, module: torch.nn.Module, input_dtype: torch.dtype | None = None) -> None:
        """`input_dtype` is for a strategy that computes with a 16-bit copy of the weights."""
        super().__init__()
        self.module, self.input_dtype = module, input_dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.input_dtype is not None:
            args, kwargs = map_tensors(lambda t: t.to(self.input_dtype) if t.is_floating_point() else t, (args, kwargs))
        return self.call(*args, **kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
