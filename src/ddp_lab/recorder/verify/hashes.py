"""Hashes of data, to tell whether two processes had the same."""

import ctypes
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ddp_lab.distributed.nested import tensors_in


def hash_of(data: Any, so_far: int = 0) -> int:
    """By value. Of an object that is no container, array or image, only the class counts."""
    if isinstance(data, Tensor):
        local = data.to_local() if hasattr(data, "to_local") else data
        if local.is_meta or local.is_nested:
            return so_far
        plain = local.detach().to_dense().cpu().contiguous()
        return zlib.crc32(ctypes.string_at(plain.data_ptr(), plain.nbytes), so_far)
    if isinstance(data, Mapping):
        data = [data[key] for key in sorted(data, key=str)]
    elif dataclasses.is_dataclass(data):
        data = list(vars(data).values())
    if isinstance(data, list | tuple):
        for item in data:
            so_far = hash_of(item, so_far)
        return so_far
    if hasattr(data, "tobytes"):
        return zlib.crc32(data.tobytes(), so_far)
    return zlib.crc32(ascii(data if isinstance(data, str | bytes | int | float) else type(data)).encode(), so_far)


def hash_rows(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int]:
    """Of the first input of a forward pass, without the padding that its attention mask shows."""
    named = {**next((each for each in args if isinstance(each, Mapping)), {}), **kwargs}
    inputs = tensors_in([named.get("input_ids"), args, named])
    first = next((tensor for tensor in inputs if tensor.dim() and type(tensor) is Tensor), None)
    if first is None or first.layout != torch.strided or first.is_nested:
        return []
    rows, mask = first.detach().cpu(), named.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == rows.shape:
        return [hash_of(row[kept]) for row, kept in zip(rows, mask.cpu().bool(), strict=True)]
    return [hash_of(row) for row in rows]
