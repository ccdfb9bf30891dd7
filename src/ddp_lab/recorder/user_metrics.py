"""`ddp_lab.log`. Outside the lab it must cost nothing, so this module loads no torch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Sink = Callable[[Mapping[str, Any]], None]

_sink: Sink | None = None


def log(**metrics: Any) -> None:
    """Add metrics of your own to the run, as in `ddp_lab.log(eval_loss=loss)`. Outside the lab it does nothing.

    A value is a number or a tensor with one element. No rank waits for another, or for its GPU.
    """
    # In compiled code the sink would break the graph, which is an error under fullgraph=True.
    if _sink is not None and not sys.modules["torch"].compiler.is_compiling():
        _sink(metrics)


def send_to(sink: Sink | None) -> Sink | None:
    """Returns where the metrics went so far."""
    global _sink
    before, _sink = _sink, sink
    return before
