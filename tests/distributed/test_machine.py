import os
import subprocess
import sys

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


@pytest.mark.parametrize(("variables", "is_kept"), [({}, True), ({"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}, False)])
def test_freed_memory_is_reused_unless_the_user_tunes_the_allocator(variables, is_kept):
    code = """
import resource
from ddp_lab.distributed.machine import keep_freed_memory
keep_freed_memory()
for step in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([b"x" * 2**22 for _ in range(8)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    faults = int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, timeout=60))
    assert (faults < 10) == is_kept
