"""Where gradients belong in DDP's buckets, so that a kernel can write one there and spare DDP its copy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

_offered: dict[int, torch.Tensor] = {}  # by the weight's address


@contextmanager
def offering(weights: Mapping[str, torch.Tensor], places: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """For one backward pass, which may overwrite what the places hold."""
    _offered.update({weights[name].data_ptr(): place for name, place in places.items()})
    try:
        yield
    finally:
        _offered.clear()


def take_place(weight: torch.Tensor) -> torch.Tensor | None:
    """Only the first to ask gets it: the second use of a shared weight must not overwrite the first one's gradient."""
    place = _offered.pop(weight.data_ptr(), None)
    return place.detach() if place is not None and place.shape == weight.shape and place.is_contiguous() else None
