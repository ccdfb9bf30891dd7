"""Tensors of which a rank may hold only a part. Each function also takes a plain tensor, which is its own only part."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, in the same memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A collective. `device` is the one that the ranks communicate from."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    # Not full_tensor(), whose functional collectives crash on gloo with a GPU's tensors.
    group, own = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1), local(tensor)
    shape = (-(-len(tensor) // group.size()), *tensor.shape[1:])
    padded, *parts = (torch.zeros(shape, dtype=own.dtype, device=device) for _ in range(1 + group.size()))
    padded[: len(own)] = own
    dist.all_gather(parts, padded, group=group)
    return torch.cat(parts)[: len(tensor)]


def fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies this rank's rows of `source`, which is whole, and reads no others."""
    if isinstance(target, DTensor):
        mesh = target.device_mesh  # FSDP shards the rows over its last dimension
        rows = -(-len(source) // mesh.size(mesh.ndim - 1))
        source = source[rows * mesh.get_local_rank(mesh.ndim - 1) :][:rows]
    local(target).copy_(source)
    return target
