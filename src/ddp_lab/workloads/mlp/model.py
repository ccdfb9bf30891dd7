"""The classifier, and its endless data: which of a row's first values is the greatest?"""

from collections.abc import Iterator

import torch
from torch import nn

from ddp_lab.training.batch import Batch

_CLASSES = 2


class Classifier(nn.Module):
    def __init__(self, width: int, dropout: float, *, has_unused: bool, has_detour: bool) -> None:
        super().__init__()
        # The head stands first, so gradients arrive in another order than DDP assumes, and it rebuilds its buckets.
        self.head = nn.Linear(width, _CLASSES)
        self.first = nn.Linear(width, width)
        self.shared = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))
        self.detour = nn.Linear(width, width) if has_detour else None
        self.unused = nn.Linear(width, width) if has_unused else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:  # [rows, width] -> [rows, classes]
        hidden = self.first(inputs)
        for _ in range(2):
            hidden = hidden + self.shared(hidden)
        if self.detour is not None and len(inputs) % 2:
            hidden = hidden + self.detour(hidden)
        return self.head(hidden)


def random_batches(width: int, most_rows: int, seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed % 2**63)
    while True:
        rows = int(torch.randint(1, most_rows + 1, (), generator=generator))
        inputs = torch.randn(rows, width, generator=generator)
        yield Batch((inputs, inputs[:, :_CLASSES].argmax(1)), samples=rows)
