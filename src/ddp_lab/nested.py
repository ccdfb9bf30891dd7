"""Tensors inside the containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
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


def tensors_in(data: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """Quick rather than complete: it looks only so deep, and only at the start of a long list."""
    if isinstance(data, torch.Tensor):
        yield data
    elif depth and isinstance(data, _SEQUENCES):
        for item in data[:64]:
            yield from (item,) if type(item) is torch.Tensor else tensors_in(item, depth - 1)
    elif depth and isinstance(data, Mapping):
        for item in data.values():
            yield from tensors_in(item, depth - 1)
