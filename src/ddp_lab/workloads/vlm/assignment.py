"""Which rank gets which rows. A row is its index here, and its work is its image's patch count."""

import itertools
import random
from collections.abc import Sequence
from typing import Literal

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.phrases import counted

Assignment = Literal["skewed", "random", "balanced", "text_only"]


def check_world_size(assignment: Assignment, world_size: int) -> None:
    if world_size < 2 and assignment in ("skewed", "text_only"):
        raise InvalidInput(
            f"workload.assignment={assignment} sets one rank against the others, but world_size=1. "
            "Use 2 or more ranks, or workload.assignment=balanced."
        )


def assign(
    patches: Sequence[int], assignment: Assignment, world_size: int, per_rank: int, seed: int
) -> list[list[int]]:
    """Each rank's rows. Every assignment deals the same ones, so that jobs differ in nothing else."""
    needed = world_size * per_rank
    if len(patches) < needed:
        raise InvalidInput(
            f"world_size={world_size} with workload.samples_per_rank={per_rank} needs {needed} different rows, and "
            f"the data gives {counted(len(patches), 'row')}. Lower one of the two, or give more rows."
        )
    order = sorted(range(len(patches)), key=lambda row: (patches[row], row))
    rows = order[-per_rank:] + order[: needed - per_rank]
    if assignment == "balanced":
        return _balance(rows, patches, world_size, per_rank)
    if assignment == "random":
        random.Random(seed).shuffle(rows)
    return [rows[start : start + per_rank] for start in range(0, needed, per_rank)]


def judge_skew(patches: Sequence[Sequence[int]]) -> tuple[bool, str]:
    """Whether rank 0's largest image is strictly larger than every other rank's, from each rank's patch counts."""
    first, others = max(patches[0]), max(map(max, patches[1:]))
    return first > others, f"The most patches in an image are {first} on rank 0 and {others} on the other ranks."


def _balance(rows: list[int], patches: Sequence[int], world_size: int, per_rank: int) -> list[list[int]]:
    """The largest row first, to the lightest rank that has room; then swaps, for as long as one evens a pair out."""
    shares: list[list[int]] = [[] for _ in range(world_size)]

    def work(share: list[int]) -> int:
        return sum(patches[row] for row in share)

    def swap_one() -> bool:
        heavy = max(shares, key=work)
        for light in sorted(shares, key=work):
            gap = work(heavy) - work(light)
            for i, j in itertools.product(range(per_rank), repeat=2):
                if 0 < patches[heavy[i]] - patches[light[j]] < gap:
                    heavy[i], light[j] = light[j], heavy[i]
                    return True
        return False

    for row in sorted(rows, key=patches.__getitem__, reverse=True):
        min((share for share in shares if len(share) < per_rank), key=work).append(row)
    while swap_one():  # each lowers the sum of the squared loads, so this ends
        pass
    return shares
