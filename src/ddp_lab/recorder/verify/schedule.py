"""Runs a copy of a learning-rate schedule ahead, since one that is stepped too often may show nothing for long."""

import copy
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_HORIZON, _MOST_TURNS = 100_000, 4


def turns_of(schedulers: Sequence[LRScheduler], optimizer: Optimizer, steps_so_far: int) -> list[int] | None:
    """The steps at which the rate begins or ceases to rise or fall. None if the schedule cannot run by itself."""
    groups = [group | {"lr": copy.deepcopy(group["lr"])} for group in optimizer.param_groups]
    stand_in = SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=optimizer.step)
    inner = {id(each) for scheduler in schedulers for each in vars(scheduler).get("_schedulers", ())}
    turns: list[int] = []
    rate, trend = sum(float(group["lr"]) for group in groups), None
    try:
        copies = [_copy(each, stand_in) for each in schedulers if id(each) not in inner]
        with warnings.catch_warnings(action="ignore"):
            for step in range(steps_so_far + 1, steps_so_far + _HORIZON):
                for each in copies:
                    each.step()
                last, rate = rate, sum(float(group["lr"]) for group in groups)
                earlier, trend = trend, (rate > last) - (rate < last)
                if earlier not in (None, trend):
                    turns.append(step)
                if len(turns) == _MOST_TURNS:
                    break
    except Exception:  # it needs a metric, or refuses to go past its end
        return turns or None
    return turns


def _copy(scheduler: LRScheduler, optimizer: Any) -> LRScheduler:
    """No deep copy, since its functions may be methods of the model."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, LRScheduler):
            vars(twin)[name] = _copy(value, optimizer)
        elif isinstance(value, list | tuple):
            vars(twin)[name] = [_copy(each, optimizer) if isinstance(each, LRScheduler) else each for each in value]
    twin.optimizer = optimizer
    return twin
