"""workload=trainer: does transformers.Trainer compute the right thing on these ranks?"""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.schema import setting
from ddp_lab.training.workload import Workload

if TYPE_CHECKING:
    from ddp_lab.training.context import Context

CheckName = Literal[
    "all",
    "eval_order",
    "loss_averaging",
    "worker_seed",
    "environment",
    "log_level",
    "training",
    "grad_accumulation",
    "resume",
    "eval",
]


@dataclass(init=False)
class _Keys:
    """Apart from the workload, whose `check` is the method that every workload has."""

    check: CheckName = setting("all", "The check to run, or all.")
    control: bool = setting(False, "Judge the deliberately broken variants instead, to see the checks fail.")


class TrainerConformance(Workload, _Keys):  # type: ignore[misc]
    preload = ("torch._dynamo", "ddp_lab.workloads.trainer.suite")

    def __init__(self, check: CheckName = "all", control: bool = False) -> None:
        self.chosen, self.control = check, control

    def run(self, ctx: Context) -> None:
        if importlib.util.find_spec("accelerate") is None:
            raise Unsupported("workload=trainer needs accelerate, as Trainer does. Run: pip install accelerate")
        from ddp_lab.workloads.trainer.suite import run_checks

        run_checks(ctx, self.chosen, self.control)
