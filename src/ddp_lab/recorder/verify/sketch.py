"""Linear sketches of a tensor that do not depend on how it is sharded.

The whole tensor is viewed as a matrix W. Projection k is u_k · W v_k, where u_k and v_k hold signs that follow from
the row's and the column's index. So the sketches of shards add up to the whole's, and the mean square of the
difference of two sketches estimates the squared norm of the tensors' difference.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ddp_lab.core.runs.sketches import PROJECTIONS

_MOST_LINES, _MOST_ELEMENTS = 2**16, 2**24  # at a time, which bounds the scratch memory at about 256 MiB
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)  # SplitMix64's
_ROW_SALT, _COLUMN_SALT = 1, 2**40


def of_tensor(tensor: Tensor) -> tuple[str, Tensor]:
    """Which part of a plain tensor or a DTensor this rank holds, and that part's sketch."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    indices = [torch.arange(size) for size in tensor.shape]
    if not hasattr(tensor, "device_mesh"):
        return "", _of_box(tensor, indices)
    sharded: Any = tensor
    coordinates, part, scale = sharded.device_mesh.get_coordinate(), [], 1.0
    for axis, placement in enumerate(sharded.placements):
        count, own = sharded.device_mesh.size(axis), coordinates[axis]
        if placement.is_replicate() or count == 1:
            continue
        part.append(own)
        if placement.is_partial():
            scale /= count if placement.reduce_op == "avg" else 1
        else:  # the placement splits the indices as it split the tensor
            along = indices[placement.dim].view(*[1] * placement.dim, -1)
            indices[placement.dim] = placement._split_tensor(along, count, with_padding=False)[0][own].flatten()
    return ",".join(map(str, part)), _of_box(sharded.to_local(), indices, tensor.shape) * scale


def of_run(elements: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    """The sketch of consecutive `elements` from `start` on, of a flattened tensor of `shape`."""
    width = math.prod(shape[_split(shape) :])
    total = torch.zeros(PROJECTIONS, dtype=torch.float64, device=elements.device)
    for row, column, block in _blocks(elements.detach(), start, width):
        rows, columns = torch.arange(row, row + block.shape[0]), torch.arange(column, column + block.shape[1])
        total += _of_matrix(block, rows, columns)
    return total


def _blocks(elements: Tensor, start: int, width: int) -> Iterator[tuple[int, int, Tensor]]:
    """The end of a row, whole rows, and the start of a row, each with its first row and column."""
    while count := len(elements):
        row, column = divmod(start, width)
        taken = min(count, width - column) if column or count < width else count - count % width
        yield row, column, elements[:taken].view(-1, min(taken, width))
        elements, start = elements[taken:], start + taken


def _of_box(local: Tensor, indices: Sequence[Tensor], shape: Sequence[int] | None = None) -> Tensor:
    """`indices` has, for each dimension, the global index of each local one."""
    shape = local.shape if shape is None else shape
    split = _split(shape)
    rows, columns = _flat(indices[:split], shape[:split]), _flat(indices[split:], shape[split:])
    return _of_matrix(local.reshape(len(rows), len(columns)), rows, columns)


def _split(shape: Sequence[int]) -> int:
    """How many dimensions make the rows. The squarest matrix needs the fewest signs."""
    return min(range(len(shape) + 1), key=lambda split: math.prod(shape[:split]) + math.prod(shape[split:]))


def _flat(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = torch.zeros(1, dtype=torch.int64)
    for index, size in zip(indices, sizes, strict=True):
        flat = (flat[:, None] * size + index).flatten()
    return flat


def _of_matrix(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """In float64, which neither autocast nor TF32 rounds."""
    total = torch.zeros(PROJECTIONS, dtype=torch.float64, device=matrix.device)
    for left in range(0, len(columns), _MOST_LINES):
        across = _signs(columns[left : left + _MOST_LINES] + _COLUMN_SALT, matrix.device)
        height = min(_MOST_LINES, _MOST_ELEMENTS // len(across))
        for top in range(0, len(rows), height):
            block = matrix[top : top + height, left : left + _MOST_LINES].double()
            total += (block @ across).mul_(_signs(rows[top : top + height] + _ROW_SALT, matrix.device)).sum(0)
    return total


def _signs(indices: Tensor, device: torch.device) -> Tensor:
    """[indices, PROJECTIONS] of 1 and -1: the bits of a hash, so that no version of torch draws others."""
    word = indices.to(device, non_blocking=True)
    for multiplier in _MULTIPLIERS:
        word = word * multiplier
        word ^= (word >> 31) & (2**33 - 1)
    bits = (word[:, None] >> torch.arange(PROJECTIONS, device=device)) & 1
    return bits.double().mul_(2).sub_(1)
