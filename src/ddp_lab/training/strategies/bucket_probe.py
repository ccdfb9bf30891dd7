"""Runs `probe_buckets` in the lab's own loop."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.step import Step
from ddp_lab.recorder.probe.buckets import BucketProbe
from ddp_lab.training.hooks import Hooks


class ProbeHooks(Hooks):
    def __init__(self, files: RankFiles, ddp: DistributedDataParallel) -> None:
        self._probe, self._ddp = BucketProbe(files), ddp

    def train_begin(self, model: object) -> None:
        self._probe.follow(self._ddp)

    def step_end(self, step: Step, metrics: dict[str, Any]) -> None:
        self._probe.step_ended(step.index, step.measured is not None)

    def train_end(self, model: object) -> None:
        self._probe.finish()
