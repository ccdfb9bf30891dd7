"""Writes what `ddp_lab.log` is given to the rank's file."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from ddp_lab.core.frames import calling_line, raised_by_signal
from ddp_lab.core.phrases import warn
from ddp_lab.core.runs.folder import RankFiles
from ddp_lab.core.runs.logged import add_logged
from ddp_lab.recorder.figures import readable
from ddp_lab.recorder.observer import Observer

_WITHIN_AN_UPDATE = ("forward", "backward", "optimizer")
_warned: set[str] = set()


def write_logged(observer: Observer, metrics: Mapping[str, Any]) -> None:
    """They belong to the update that is under way, or else to the last one."""
    recorder, device = observer.recorder, observer.device
    files = RankFiles(recorder.journal.files.folder, recorder.rank)
    step = recorder.step - (recorder.phase not in _WITHIN_AN_UPDATE)
    for name, value in metrics.items():
        write = functools.partial(_write, files, step, name)
        if isinstance(value, numbers.Real):
            write(value)
        elif (tensor := readable(value)) is None or tensor.numel() != 1 or tensor.is_complex():
            kind = type(value).__name__ + (f" of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else "")
            _warn_once(name, f"it is a {kind}. Give a number or a tensor of one element")
        elif not device.capturing:
            device.adopt(tensor.device)
            if tensor.is_cuda and tensor.device != device.gpu:
                _warn_once(name, f"it is on {tensor.device}. Move it to {device.gpu}, where this rank trains")
            device.fetch(tensor.detach(), write)


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warn(f"{name} at {calling_line()} is not logged: {reason}.")


def _write(files: RankFiles, step: int, name: str, value: Any) -> None:
    try:
        add_logged(files, step, name, float(value))
    except OSError as error:  # the folder is gone or the disk is full, of which the journal warns
        if raised_by_signal(error):
            raise
