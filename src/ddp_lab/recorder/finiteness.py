"""Notes NaN and infinity where they arise, before an all-reduce gives them to every rank."""

import cmath
import math
import re
import time

import torch

from ddp_lab.core.runs.events import NonFinite, Screening
from ddp_lab.recorder.core import Recorder
from ddp_lab.recorder.device import Device, is_plain, memory_of, sample, sample_bytes, stride
from ddp_lab.recorder.weights import Weights

_READ_WHOLE = 2**16  # elements; of a larger bucket only a sample is read, since NaN seldom comes alone
_SAMPLED = 2**8
# An element's last byte has its sign and the top of its exponent, which is all ones in NaN and infinity.
# Finite numbers share that only above 1e38, where training is lost too.
_OVERFLOWED = {
    torch.float16: re.compile(rb"[\x7c-\x7f\xfc-\xff]"),
    **dict.fromkeys((torch.bfloat16, torch.float32, torch.float64), re.compile(rb"[\x7f\xff]")),
}


def exponents_of(tensor: torch.Tensor) -> memoryview | None:
    """The last bytes of a sample of a large CPU tensor's elements, as a view that is valid while it lives."""
    is_readable = is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()
    if not is_readable or tensor.numel() <= _READ_WHOLE or tensor.dtype not in (torch.bfloat16, torch.float32):
        return None
    size = tensor.element_size()
    return memory_of(tensor)[size - 1 :: size * stride(tensor.numel(), _SAMPLED)]


class Finiteness:
    def __init__(self, recorder: Recorder, device: Device, weights: Weights) -> None:
        self._recorder, self._device, self._weights = recorder, device, weights
        self._found: str | None = None  # in this backward pass, on a CPU
        self._sums: list[tuple[str, torch.Tensor]] = []  # of this backward pass, on a GPU
        self._suspect: NonFinite | None = None
        self._poisoned = self._has_looked = False

    def look_at(self, source: str, tensor: torch.Tensor) -> None:
        if self._poisoned or self._device.capturing:
            return
        if not self._has_looked and is_plain(tensor) and tensor.dtype in _OVERFLOWED:
            self._has_looked = True
            self._recorder.journal.fact(Screening(source))
        if type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.dim():
            self._found = self._found or (None if cmath.isfinite(tensor.item()) else source)
            return
        pattern = _OVERFLOWED.get(tensor.dtype)
        if pattern is None or not is_plain(tensor):
            return
        most = _READ_WHOLE if tensor.numel() <= _READ_WHOLE else _SAMPLED
        if tensor.is_cpu:
            size = tensor.element_size()
            if self._found is None and pattern.search(sample_bytes(tensor, most)[size - 1 :: size]):
                self._found = source
        elif tensor.device == self._device.gpu:
            self._sums.append((source, sample(tensor, most).sum(dtype=torch.float32)))

    def look_at_exponents(self, source: str, exponents: memoryview) -> None:
        """The same for what `exponents_of` gave."""
        sampled = exponents.tobytes()
        if self._found is None and not self._poisoned and (0x7F in sampled or 0xFF in sampled):
            self._found = source

    def backward_ended(self, backward: int, where: str | None) -> None:
        if self._found is None and not self._sums:
            return
        record = NonFinite(time.time(), self._recorder.step, backward, "", [], where)
        found, sums, self._found, self._sums = self._found, self._sums, None, []

        def judge(values: torch.Tensor) -> None:
            for (source, _), value in zip(sums, values.tolist(), strict=True):
                if not math.isfinite(value):
                    self._note(record._replace(source=source))
                    break

        if found is not None:
            self._note(record._replace(source=found))
        else:
            self._device.fetch(torch.stack([value for _, value in sums]), judge)

    def _note(self, record: NonFinite) -> None:
        if not self._poisoned:
            self._recorder.journal.event(record)
            self._suspect = self._suspect or record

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
