"""Every use of torch's private API, so that an upgrade of torch has one file to check."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, data)


def cuda_sleep(cycles: int) -> None:
    """Keep the current CUDA stream busy, without blocking the host."""
    torch.cuda._sleep(cycles)


def time_every_ddp_iteration(model: DistributedDataParallel) -> None:
    model._set_ddp_runtime_logging_sample_rate(1)


def ddp_statistics(model: DistributedDataParallel) -> dict[str, Any]:
    """DDP's own statistics, with the times of the iteration that has just ended."""
    assert model.logger is not None
    model.logger.set_runtime_stats_and_log()  # DDP itself would do this in its next forward
    return model._get_ddp_logging_data()
