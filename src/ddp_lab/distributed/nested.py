"""Tensors inside the containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

_SEQUENCES = (list, tuple)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """The same containers with changed tensors. Unlike torch's pytrees it knows any mapping, such as BatchEncoding."""
    if isinstance(data, torch.Tensor):
        return change(data)
    if isinstance(data, MutableMapping):
        result = copy.copy(data)
        for key, value in data.items():
            result[key] = map_tensors(change, value)
        return result
    if isinstance(data, list | tuple):
        items = [map_tensors(change, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if field.init]
        return dataclasses.replace(data, **{name: map_tensors(change, getattr(data, name)) for name in names})
    return data


def tensors_in(data: Any, depth: int = 3) -> list[torch.Tensor]:
    """Quick rather than complete: it looks only so deep, and only at the start of a long list."""
    if isinstance(data, torch.Tensor):
        return [data]
    found: list[torch.Tensor] = []
    if depth:
        for item in data[:64] if isinstance(data, _SEQUENCES) else data.values() if isinstance(data, Mapping) else ():
            found += [item] if type(item) is torch.Tensor else tensors_in(item, depth - 1)
    return found
