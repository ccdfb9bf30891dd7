"""The events of a rank's life. The loop or the workload calls them; what measures, checks or injects listens."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ddp_lab.core.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from ddp_lab.training.batch import Batch
    from ddp_lab.training.wrapper import Wrapper


class Hooks:
    """Does nothing at each event, in the order in which they occur."""

    def model_wrapped(self, model: Wrapper) -> None:
        """Before any pass through the wrapper, also before those that a resume rehearses."""

    def train_begin(self, model: Wrapper) -> None:
        pass

    def step_begin(self, step: Step) -> None:
        """Before the step's clock starts."""

    def batch_loaded(self, step: Step, batch: Batch) -> Batch:
        """Returns the batch to train on."""
        return batch

    def forward_begin(self, step: Step, batch: Batch) -> None:
        pass

    def loss_computed(self, step: Step, loss: Tensor) -> Tensor:
        """Returns the loss to differentiate."""
        return loss

    def gradients_ready(self, step: Step, loss_scale: float) -> None:
        """The gradients are reduced and unscaled, and not yet clipped. The step's clock is paused."""

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        """After the step's clock has stopped. `metrics` becomes the step's line, and may be added to.

        Where the host runs ahead of a GPU, the times, the loss and the gradient's norm are not in it yet.
        """

    def step_written(self, step: Step, line: dict[str, Any]) -> None:
        """The line is complete. Where the host runs ahead, this comes on another thread, during the next step."""

    def train_end(self, model: Wrapper) -> None:
        pass


class AllHooks:
    """Passes each event to several listeners, in order."""

    def __init__(self, listeners: Iterable[Hooks]) -> None:
        self._listeners = list(listeners)

    def emit(self, event: Callable[..., None], *arguments: Any) -> None:
        for listener in self._listeners:
            getattr(listener, event.__name__)(*arguments)

    def thread(self, event: Callable[..., Any], step: Step, value: Any) -> Any:
        """For the events that return a value: each listener gets what the one before returned."""
        for listener in self._listeners:
            value = getattr(listener, event.__name__)(step, value)
        return value
