"""Host memory that processes share through a file descriptor.

It has no name, so the kernel frees it with its last user, however that one ends.
"""

import mmap
import os

import torch

NAME = "ddp_lab_window"  # only a label, in /proc/PID/maps


def create(nbytes: int, device: torch.device) -> int:
    descriptor = os.memfd_create(NAME)
    try:
        os.posix_fallocate(descriptor, 0, nbytes)  # a lack of memory is an error now, not SIGBUS in a later write
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach(descriptor: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """The memory as bytes. It stays mapped for as long as this tensor lives."""
    return torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)
