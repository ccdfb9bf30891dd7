"""torch.distributed.pipelining."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.parallelism import Adapter, Patch


class Pipeline(Adapter):
    modules = ("torch.distributed.pipelining.schedules",)

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._ranks = observer, 1

    @classmethod
    def patches(cls, module: ModuleType) -> Iterable[Patch]:
        return (
            Patch(module.PipelineScheduleSingle, "step", cls._batch_begins),
            Patch(module.PipelineScheduleMulti, "step", cls._batch_begins),
            Patch(module._PipelineStageBase, "forward_one_chunk", cls._forward_begins),
        )

    def model_ranks(self) -> int:
        return self._ranks

    def _batch_begins(self, args: Any, kwargs: Any) -> None:
        """Only the first stage is given inputs."""
        self._observer.waits.is_on = True
        keywords = {name: value for name, value in kwargs.items() if name not in ("target", "losses")}
        self._observer.offer_inputs((*args[1:], keywords))
        if self._observer.figures and args[0].scale_grads:
            self._observer.figures.gradients_divided(args[0]._n_microbatches)

    def _forward_begins(self, args: Any, _kwargs: Any) -> None:
        stage, observer = args[0], self._observer
        self._ranks = stage.group_size
        observer.stage = min(stage.stage_index, observer.stage if observer.stage is not None else stage.num_stages)
        if stage.has_backward:  # else the schedule evaluates
            observer.enter_phase("forward")
