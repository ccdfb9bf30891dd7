"""A workload's learning-rate scheduler: the loop steps it, and a resume brings it to the checkpoint's step."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddp_lab.core.errors import InvalidInput
from ddp_lab.distributed.nested import map_tensors
from ddp_lab.training.context import Context

HAND_IT_OVER = "Let build_optimizer return (optimizer, scheduler), and leave stepping it to the loop."


@dataclass
class Schedule:
    optimizer: Optimizer
    scheduler: LRScheduler | None
    steps: int = 0  # fewer than the updates, where a loss scaler has skipped some
    _idle: dict[int, dict[str, Any]] = field(default_factory=dict)  # the groups that were set aside, by their index

    @classmethod
    def of(cls, built: object, ctx: Context) -> "Schedule":
        """From what `build_optimizer` returned."""
        returned = f"build_optimizer() of workload={ctx.job.workload.name} returned"
        match built:
            case ReduceLROnPlateau() | (_, ReduceLROnPlateau()):
                raise InvalidInput(
                    f"{returned} a ReduceLROnPlateau, but the loop has no validation loss to step it with. "
                    "Use a scheduler that follows the step count."
                )
            case LRScheduler():
                return cls(built.optimizer, built)
            case (optimizer, LRScheduler() as scheduler):
                if scheduler.optimizer is not optimizer:
                    raise InvalidInput(f"{returned} a scheduler of another optimizer. Build it on the one returned.")
                return cls(optimizer, scheduler)
            case (optimizer, None) | optimizer if hasattr(optimizer, "param_groups"):
                return cls(optimizer, None)  # type: ignore[arg-type]
        kinds = ", ".join(type(part).__name__ for part in (built if isinstance(built, tuple | list) else [built]))
        raise InvalidInput(f"{returned} {kinds}. Return an optimizer, or (optimizer, scheduler) with an LRScheduler.")

    @property
    def rates(self) -> list[float]:
        return rates_of(self.optimizer.param_groups)

    @property
    def has_hidden_scheduler(self) -> bool:
        """The workload steps a scheduler itself. It shows, since a scheduler leaves this key in its optimizer."""
        return self.scheduler is None and any("initial_lr" in group for group in self.optimizer.param_groups)

    def set_aside_idle_groups(self) -> None:
        """Takes the groups that train nothing out of the optimizer. The scheduler still sees them."""
        groups = self.optimizer.param_groups
        self._idle = {i: group for i, group in enumerate(groups) if not any(p.requires_grad for p in group["params"])}
        groups[:] = [group for i, group in enumerate(groups) if i not in self._idle]

    def step(self) -> None:
        if self.scheduler is not None:
            groups = self.optimizer.param_groups
            for index, group in self._idle.items():
                groups.insert(index, group)
            self.scheduler.step()
            for index in reversed(self._idle):
                del groups[index]
            self.steps += 1

    def fast_forward(self, steps: int) -> None:
        """Loading a saved state instead would mix the old job's rates and length with this job's lambdas."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            for _ in range(steps):
                self.step()

    def state_dict(self) -> dict[str, Any] | None:
        if self.scheduler is None:
            return None
        return {"steps": self.steps, "state": map_tensors(torch.Tensor.tolist, self.scheduler.state_dict())}  # type: ignore[arg-type]


def rates_of(groups: list[dict[str, Any]]) -> list[float]:
    """An optimizer that finds its own step size may have none."""
    return [float(group["lr"]) for group in groups if group.get("lr") is not None]
