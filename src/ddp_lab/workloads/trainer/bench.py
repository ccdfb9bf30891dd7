"""What all checks share: a Trainer on this rank, and the form of a check."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import PrinterCallback, Trainer, TrainingArguments

from ddp_lab.core.runs.records import Check
from ddp_lab.training.context import Context

T = TypeVar("T")


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    passed: bool
    detail: str  # what was observed, and the limit
    metrics: Mapping[str, float] = field(default_factory=dict)
    beside: Sequence[Check] = ()  # where the libraries have a known bug, which must not hide the rest of this check


@dataclass(frozen=True)
class Control:
    """A way to break what a check looks at."""

    name: str
    needs_peers: bool = False


@dataclass(frozen=True)
class Conformance:
    """One check. `run` takes None for the real thing, or one of `controls`, which it must then fail."""

    name: str
    run: Callable[["Bench", Control | None], Verdict]
    controls: Sequence[Control]


@dataclass(frozen=True)
class Bench:
    ctx: Context
    scratch: Path  # of this node
    leader: int  # this node's first rank

    def arguments(self, **overrides: Any) -> Any:
        """In float32, silent, and without what would blur a comparison: clipping, a schedule, hidden NaNs."""
        ctx = self.ctx
        defaults = {
            "output_dir": str(self.scratch),
            "use_cpu": ctx.device.type == "cpu",
            "tf32": False if ctx.device.type == "cuda" else None,
            "seed": ctx.job.seed % 2**31,
            "max_grad_norm": 0.0,
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
            "report_to": "none",
            "disable_tqdm": True,
            "log_level": "error",
            "log_level_replica": "error",
            "log_on_each_node": False,
        }
        return TrainingArguments(**defaults | overrides)

    def trainer(
        self, model: torch.nn.Module, arguments: Mapping[str, Any], cls: type | None = None, **parts: Any
    ) -> Any:
        trainer = (cls or Trainer)(model=model, args=self.arguments(**arguments), **parts)
        trainer.remove_callback(PrinterCallback)
        return trainer

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.ctx.world_size
        dist.all_gather_object(values, value)
        return values

    def worst(self, error: float) -> float:
        """The greatest of the ranks' errors. NaN counts as infinite."""
        return greatest(self.gather(error))


def greatest(errors: Sequence[float]) -> float:
    return torch.tensor(errors, dtype=torch.float64).nan_to_num(torch.inf, torch.inf).max().item()


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
