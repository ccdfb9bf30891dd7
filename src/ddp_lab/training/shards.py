"""Tensors of which a rank may hold only a part. Each function also takes a plain tensor, which is its own only part."""

import torch
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, in the same memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A collective. `device` is the one that the ranks communicate from."""
    return tensor.detach().to(device).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies this rank's rows of `source`, which is whole, and reads no others."""
    if isinstance(target, DTensor):
        mesh = target.device_mesh  # FSDP shards the rows over its last dimension
        rows = -(-len(source) // mesh.size(mesh.ndim - 1))
        source = source[rows * mesh.get_local_rank(mesh.ndim - 1) :][:rows]
    local(target).copy_(source)
    return target
