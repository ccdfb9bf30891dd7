"""Runs `probe_buckets` in the lab's own loop."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.recorder.probe.buckets import BucketProbe
from ddp_lab.training.hooks import Hooks, Step


class ProbeHooks(Hooks):
    def __init__(self, files: RankFiles) -> None:
        self._probe = BucketProbe(files)

    def train_begin(self, model: DistributedDataParallel) -> None:
        self._probe.follow(model)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        self._probe.step_ended(step.index, step.measured is not None)

    def train_end(self, model: DistributedDataParallel) -> None:
        self._probe.finish()
