"""Notes NaN and infinity where they arise, before an all-reduce gives them to every rank."""

import math
import time

import torch

from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device, is_plain, sample
from ddp_lab.recorder.weights import Weights
from ddp_lab.runs.events import NonFinite

_READ_WHOLE = 2**18  # elements; of a larger bucket only a sample is read, since NaN seldom comes alone
_SAMPLED = 2**11


class Finiteness:
    def __init__(self, recorder: Recorder, device: Device, weights: Weights) -> None:
        self._recorder, self._device, self._weights = recorder, device, weights
        self._sums: dict[str, list[torch.Tensor]] = {}
        self._suspect: NonFinite | None = None
        self._poisoned = False

    def look_at(self, source: str, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and tensor.is_floating_point() and not (self._poisoned or self._device.capturing):
            values = tensor.detach() if tensor.numel() <= _READ_WHOLE else sample(tensor, _SAMPLED)
            self._sums.setdefault(source, []).append(values.sum(dtype=torch.float32))

    def backward_ended(self, backward: int, where: str | None) -> None:
        sums, self._sums = self._sums, {}
        sources = [source for source, values in sums.items() for _ in values]
        values = [value for values in sums.values() for value in values]
        if len({value.device for value in values}) != 1:
            return
        step = self._recorder.step

        def judge(fetched: torch.Tensor) -> None:
            bad = [source for source, value in zip(sources, fetched.tolist(), strict=True) if not math.isfinite(value)]
            if bad and not self._poisoned:
                record = NonFinite(time.time(), step, backward, bad[0], [], where)
                self._recorder.journal.event(record)
                self._suspect = self._suspect or record

        self._device.fetch(torch.stack(values), judge)

    def step_ended(self) -> None:
        """It matters only if it got into the weights: a loss scaler or the script may have skipped the update."""
        suspect = self._suspect
        if suspect is None or self._device.capturing:
            return
        self._suspect = None
        parameters = self._weights.named()
        if len({p.device for p in parameters.values()}) != 1:
            return

        def judge(sums: torch.Tensor) -> None:
            names = [name for name, value in zip(parameters, sums.tolist(), strict=True) if not math.isfinite(value)]
            if names and not self._poisoned:
                self._poisoned = True
                self._recorder.journal.event(suspect._replace(time=time.time(), source="weights", names=names[:32]))

        self._device.fetch(torch.stack([p.detach().sum(dtype=torch.float32) for p in parameters.values()]), judge)
