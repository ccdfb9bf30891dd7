"""A Lightning script names its number of devices. A reference has its own."""

import functools
import os
from types import ModuleType
from typing import Any

CONNECTORS = [
    *(f"{name}.trainer.connectors.accelerator_connector" for name in ("lightning.pytorch", "pytorch_lightning")),
    *(f"{name}.connector" for name in ("lightning.fabric", "lightning_fabric")),
]


def fit_devices(module: ModuleType) -> None:
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    make = connector.__init__

    @functools.wraps(make)
    def make_for_these_ranks(self: Any, *args: Any, **kwargs: Any) -> None:
        on_host = int(os.environ["LOCAL_WORLD_SIZE"])
        make(self, *args, **kwargs | {"devices": on_host, "num_nodes": int(os.environ["WORLD_SIZE"]) // on_host})

    connector.__init__ = make_for_these_ranks
