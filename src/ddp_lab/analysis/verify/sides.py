"""One run of the script, with its ranks' sketches put together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy
from numpy.typing import NDArray

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.sketches import PROJECTIONS, OptimizerStep, Pass, Shard, decode, read_steps

Quantity = Literal["before", "gradient", "after"]
Sketches = NDArray[numpy.float64]  # [replicas, PROJECTIONS]


@dataclass(frozen=True)
class Update:
    steps: list[list[OptimizerStep]]  # of each rank

    @cached_property
    def shards(self) -> list[dict[str, Shard]]:
        """Each rank's. A parameter that a later optimizer trains was also listed, as untrained, in the first step."""
        return [{shard.name: shard for step in steps for shard in step.shards} for steps in self.steps]

    @cached_property
    def parameters(self) -> dict[str, Shard]:
        """One rank's shard of each, a trained one if there is any."""
        everyones = [shard for shards in self.shards for shard in shards.values()]
        return {shard.name: shard for shard in [*everyones, *(each for each in everyones if each.gradient)]}

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(shard.shape) for name, shard in self.parameters.items()}

    @cached_property
    def rates(self) -> dict[str, float]:
        return {name: shard.rate for name, shard in self.parameters.items() if shard.rate is not None}

    @property
    def trained(self) -> list[str]:
        return [name for name, shard in self.parameters.items() if shard.gradient]

    @property
    def backwards(self) -> int:
        return max(sum(step.backwards for step in steps) for steps in self.steps)

    @property
    def first(self) -> OptimizerStep:
        return self.steps[0][0]

    def sketches(self, name: str, quantity: Quantity) -> Sketches:
        """Of the whole parameter, once for each replica. Where there is none, that is zero."""
        parts = self._parts(name, quantity)
        replicas = max(map(len, parts), default=1)
        whole = numpy.zeros((replicas, PROJECTIONS))
        for part in parts:
            whole += [part[replica % len(part)][1] for replica in range(replicas)]
        return whole

    def change(self, name: str) -> Sketches:
        """What the optimizers have added to it."""
        return self._trained_only.sketches(name, "after") - self._trained_only.sketches(name, "before")

    @cached_property
    def _trained_only(self) -> "Update":
        return Update(
            [[replace(s, shards=[each for each in s.shards if each.after]) for s in own] for own in self.steps]
        )

    def ranks_of(self, name: str, quantity: Quantity, replica: int) -> list[int]:
        return [part[replica % len(part)][0] for part in self._parts(name, quantity)]

    def parts(self, name: str, quantity: Quantity) -> dict[int, Sketches]:
        """One replica's, by the rank that holds each."""
        return dict(part[0] for part in self._parts(name, quantity))

    def is_sharded(self, name: str) -> bool:
        return len(self._parts(name, "before")) > 1

    def _parts(self, name: str, quantity: Quantity) -> list[list[tuple[int, Sketches]]]:
        parts = defaultdict(list)
        for rank, shards in enumerate(self.shards):
            if name in shards and (found := getattr(shards[name], quantity)):
                values = numpy.array(decode(found[1]) or [0.0] * PROJECTIONS)
                values[numpy.isinf(values)] = numpy.nan  # with which NumPy computes without a warning
                parts[found[0]].append((rank, values))
        return list(parts.values())


@dataclass(frozen=True)
class Side:
    updates: list[Update]  # those that every rank has made
    ranks: list[list[OptimizerStep]] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def eps(self) -> float:
        return max((step.eps for step in self.all_steps()), default=0.0)

    @property
    def obstacle(self) -> str | None:
        return next((step.obstacle for step in self.all_steps() if step.obstacle), None)

    def of_optimizer(self, place: int) -> list[OptimizerStep]:
        """Rank 0's steps that have this place in their updates."""
        return [update.steps[0][place] for update in self.updates if place < len(update.steps[0])]

    def all_steps(self) -> Iterator[OptimizerStep]:
        return (step for steps in self.ranks for step in steps)

    def passes(self, rank: int) -> dict[str, Pass]:
        return {each.key: each for step in self.ranks[rank] for each in step.passes}


def read_side(folder: RunFolder, world_size: int) -> Side:
    return side_of([read_steps(folder.rank(rank)) for rank in range(world_size)])


def side_of(ranks: Sequence[list[OptimizerStep]]) -> Side:
    count = min((steps[-1].update + 1 if steps else 0 for steps in ranks), default=0)
    updates = [Update([[step for step in steps if step.update == index] for steps in ranks]) for index in range(count)]
    return Side(updates, list(ranks))
