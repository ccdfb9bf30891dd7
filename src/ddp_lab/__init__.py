"""A Hydra-configured lab for distributed PyTorch.

The names in `__all__` are the whole Python API; every other module is internal. They are imported
on first use, so that importing the package loads neither torch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddp_lab.core import VERSION

if TYPE_CHECKING:
    from ddp_lab.analysis.dataframes import Runs, load_runs
    from ddp_lab.core.errors import InvalidInput, Unsupported
    from ddp_lab.distributed.ulysses.all_to_all import Ulysses
    from ddp_lab.recorder.user_metrics import log
    from ddp_lab.training.batch import Batch
    from ddp_lab.training.context import Context
    from ddp_lab.training.workload import TrainingWorkload, Workload

__version__ = VERSION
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
    "log",
]

_HOMES = {
    "Batch": "training.batch",
    "Context": "training.context",
    "InvalidInput": "core.errors",
    "Runs": "analysis.dataframes",
    "TrainingWorkload": "training.workload",
    "Ulysses": "distributed.ulysses.all_to_all",
    "Unsupported": "core.errors",
    "Workload": "training.workload",
    "load_runs": "analysis.dataframes",
    "log": "recorder.user_metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
