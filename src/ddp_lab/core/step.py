"""One optimizer update, as the lab's loop and a watched script both count them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    index: int  # attempted updates from 0, warm-up included
    measured: int | None  # from 0 at the first measured step; None during the warm-up
