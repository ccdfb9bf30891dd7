"""Keeps a model from a backend that cannot count its elements."""

from torch import nn

from ddp_lab.core.errors import Unsupported
from ddp_lab.training.hooks import Hooks


class SizeGuard(Hooks):
    """Refuses a model whose count would overflow, before its first pass."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count

    def model_wrapped(self, model: nn.Module) -> None:
        count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        if count > self._max_count:
            raise Unsupported(
                f"The model has {count:,} trained parameters, which the first step may reduce in one call, and "
                f"torch's own MPI backend counts only to {self._max_count:,}. Use backend.implementation=mpi4py."
            )
