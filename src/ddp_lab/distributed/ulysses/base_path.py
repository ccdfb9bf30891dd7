"""The exchange through the group's own all-to-all. It works anywhere, and is the fast path's reference."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SEQUENCE, HEADS = 1, 2  # of [batch, sequence, heads, dim]


class Direction(NamedTuple):
    """Rank r gets block r of `scatter` from every rank, and joins these along `gather` in the ranks' order."""

    scatter: int
    gather: int

    def reversed(self) -> "Direction":
        return Direction(self.gather, self.scatter)

    def output_shape(self, tensor: Tensor, ranks: int) -> list[int]:
        shape = list(tensor.shape)
        shape[self.scatter] //= ranks
        shape[self.gather] *= ranks
        return shape


SCATTER_HEADS = Direction(scatter=HEADS, gather=SEQUENCE)
GATHER_HEADS = SCATTER_HEADS.reversed()


def all_to_all(tensor: Tensor, direction: Direction, group: dist.ProcessGroup) -> Tensor:
    ranks = group.size()
    # [ranks, *block], by receiver and then by sender
    outgoing = tensor.unflatten(direction.scatter, (ranks, -1)).movedim(direction.scatter, 0).contiguous()
    incoming = torch.empty(outgoing.shape, dtype=tensor.dtype, device=tensor.device)
    dist.all_to_all_single(_as_bytes(incoming), _as_bytes(outgoing), group=group)
    return incoming.movedim(0, direction.gather).contiguous().view(direction.output_shape(tensor, ranks))


def _as_bytes(tensor: Tensor) -> Tensor:
    """Each backend refuses some dtypes, and nothing is computed here."""
    return tensor.resolve_conj().resolve_neg().as_strided([tensor.numel()], [1]).view(torch.uint8)
