"""What a workload gives the loop to train on."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Batch:
    """One micro-batch of one rank."""

    data: Any
    """Tensors, alone or in tuples, lists and dictionaries. The loop moves them to the device."""
    samples: int
    loss_terms: int | None = None
    """How many terms the loss is the mean of, such as labelled tokens. By default, `samples`."""
    tokens: int | None = None
    padding_tokens: int | None = None
    shared_tokens: int | None = None
    """Those of `tokens` that cost no work, since another example's stand in for them."""
    flops: int | None = None
    """The operations that training on it needs, where `flops_per_token` is too simple, as with attention."""

    @property
    def weight(self) -> int:
        return self.samples if self.loss_terms is None else self.loss_terms
