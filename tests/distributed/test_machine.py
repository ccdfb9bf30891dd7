import pytest
import torch

from ddp_lab.core.errors import Unsupported
from ddp_lab.distributed.machine import select_device


@pytest.mark.parametrize(
    ("cuda", "hip", "visible", "remedy"),
    [
        (None, None, None, "Install a CUDA build"),
        ("13.0", None, "", "CUDA_VISIBLE_DEVICES='' and a driver for CUDA 13.0"),
        ("13.0", None, None, "`nvidia-smi` shows a GPU and a driver for CUDA 13.0"),
        (None, "6.4", None, "`rocm-smi` shows a GPU and a driver for HIP 6.4"),
    ],
)
def test_a_missing_gpu_is_put_down_to_the_build_the_variable_or_the_driver(monkeypatch, cuda, hip, visible, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(Unsupported, match=remedy):
        select_device("cuda", 0)
