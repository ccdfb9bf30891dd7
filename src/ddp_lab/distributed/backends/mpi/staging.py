"""Memory that MPI can address: contiguous, and on the host unless the library is CUDA-aware.

A tensor that is so already is used as it is, and nothing is copied.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Staging:
    cuda_aware: bool

    def room(self, tensor: Tensor) -> Tensor:
        """Where MPI can put what `tensor` is to hold."""
        if tensor.is_contiguous() and (tensor.is_cpu or self.cuda_aware):
            return tensor
        return self.scratch(tensor, 1).view(tensor.shape)

    def read(self, tensor: Tensor, apart_from: Tensor | None = None) -> Tensor:
        """The tensor's values. MPI forbids a call's input and output to overlap, and torch does not."""
        overlaps = apart_from is not None and _overlap(tensor, apart_from)
        staged = self.scratch(tensor, 1).view(tensor.shape) if overlaps else self.room(tensor)
        if staged is not tensor:
            self.write(staged, tensor)
        return staged

    def scratch(self, like: Tensor, rows: int) -> Tensor:
        """[rows, like.numel()], uninitialised."""
        is_pinned = like.is_cuda and not self.cuda_aware
        device = "cpu" if is_pinned else like.device
        return torch.empty(rows, like.numel(), dtype=like.dtype, device=device, pin_memory=is_pinned)

    @staticmethod
    def write(tensor: Tensor, values: Tensor) -> None:
        if values is not tensor:
            with torch.inference_mode():  # a collective may write to a parameter, or to an inference tensor
                tensor.copy_(values.view(tensor.shape))


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes
