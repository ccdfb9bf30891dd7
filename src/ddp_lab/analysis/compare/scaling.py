"""Scaling efficiency, among groups that differ only in how many ranks they have."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.analysis.compare.groups import Group
from ddp_lab.analysis.compare.intervals import change
from ddp_lab.analysis.metrics import TIME_PER_STEP

SIZE_KEYS = ("world_size", "nodes")


@dataclass(frozen=True)
class Scaling:
    """Throughput per rank, as a share of that in the smallest world."""

    smallest: Group
    world_size: int
    metric: str  # with the step time, each rank is taken to do the same work at every size
    efficiency_percent: float
    interval: tuple[float, float] | None


def scaling(groups: Sequence[Group]) -> dict[Group, Scaling]:
    series = defaultdict(list)
    for group in groups:
        if group.values(TIME_PER_STEP) and _size(group) > 0:
            rest = frozenset(item for item in group.config.items() if item[0] not in (*SIZE_KEYS, "label"))
            machine = (group.software.get(name) for name in ("torch_version", "device_name", "backend_used", "code"))
            series[group.in_baseline, rest, *machine].append(group)
    found = {}
    for members in series.values():
        smallest = min(members, key=_size)
        if all(_size(group) == _size(smallest) for group in members):
            continue
        rates = (name for name in ("tokens_per_s", "samples_per_s") if all(group.values(name) for group in members))
        metric = next(rates, TIME_PER_STEP)
        for group in members:
            if gain := change(_per_rank(smallest, metric), _per_rank(group, metric), len(members) - 1):
                ends = gain.interval if group is not smallest else None
                interval = (100 + ends[0], 100 + ends[1]) if ends else None
                found[group] = Scaling(smallest, _size(group), metric, 100 + gain.percent, interval)
    return found


def _size(group: Group) -> int:
    return int(group.runs[0].config["world_size"])


def _per_rank(group: Group, metric: str) -> list[float]:
    return [
        1 / value if metric == TIME_PER_STEP else value / _size(group) for value in group.values(metric) if value > 0
    ]
