"""A Hydra-configured lab for distributed PyTorch.

The names in `__all__` are the whole Python API; every other module is internal. They are imported
on first use, so that importing the package loads neither torch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddp_lab.analysis.frames import Runs, load_runs
    from ddp_lab.context import Context
    from ddp_lab.errors import InvalidInput, Unsupported
    from ddp_lab.ops.ulysses import Ulysses
    from ddp_lab.workload import Batch, TrainingWorkload, Workload

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Context",
    "InvalidInput",
    "Runs",
    "TrainingWorkload",
    "Ulysses",
    "Unsupported",
    "Workload",
    "load_runs",
]

_HOMES = {
    "Batch": "workload",
    "Context": "context",
    "InvalidInput": "errors",
    "Runs": "analysis.frames",
    "TrainingWorkload": "workload",
    "Ulysses": "ops.ulysses",
    "Unsupported": "errors",
    "Workload": "workload",
    "load_runs": "analysis.frames",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
