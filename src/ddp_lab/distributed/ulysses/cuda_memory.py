"""GPU memory that processes share through a file descriptor: CUDA IPC by the driver's virtual memory API.

The driver frees it with its last user, so ranks may let go, or die, in any order. torch's own sharing of
CUDA tensors counts its users in a file under /dev/shm, which SIGKILL leaves behind.
"""

import ctypes
import functools
import weakref
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

from ddp_lab.distributed.torch_private import bytes_at

# From cuda.h.
_ALLOCATION_TYPE_PINNED = _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = _LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3
_GRANULARITY_MINIMUM = 0
_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", _Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_uint64),
    )


class _AccessDesc(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


def create(nbytes: int, device: torch.device) -> int:
    handle, descriptor = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), _whole_pages(nbytes, device), byref(_properties(device)), _NO_FLAGS)
    try:
        _call("cuMemExportToShareableHandle", byref(descriptor), handle, _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, _NO_FLAGS)
    finally:
        _call("cuMemRelease", handle)  # the descriptor holds the memory now
    return descriptor.value


def attach(descriptor: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """The memory, on whichever GPU it lies, as bytes for `device`. It stays mapped while this tensor lives."""
    handle, address, size = c_uint64(), c_uint64(), _whole_pages(nbytes, device)
    access = _AccessDesc(_Location(_LOCATION_TYPE_DEVICE, device.index), _ACCESS_READ_WRITE)
    with ExitStack() as undo:
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        undo.callback(_call, "cuMemRelease", handle)
        _call("cuMemAddressReserve", byref(address), size, c_size_t(0), c_uint64(0), _NO_FLAGS)
        undo.callback(_call, "cuMemAddressFree", address, size)
        _call("cuMemMap", address, size, c_size_t(0), handle, _NO_FLAGS)
        undo.callback(_call, "cuMemUnmap", address, size)
        _call("cuMemSetAccess", address, size, byref(access), c_size_t(1))  # fails if no link joins the two GPUs
        tensor = bytes_at(address.value, nbytes, device)
        weakref.finalize(tensor, undo.pop_all().close).atexit = False
    return tensor


def _properties(device: torch.device) -> _AllocationProp:
    location = _Location(_LOCATION_TYPE_DEVICE, device.index)
    return _AllocationProp(_ALLOCATION_TYPE_PINNED, _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, location)


def _whole_pages(nbytes: int, device: torch.device) -> c_size_t:
    page = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(page), byref(_properties(device)), _GRANULARITY_MINIMUM)
    return c_size_t(-(-nbytes // page.value) * page.value)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} gave {name.value.decode() if name.value else status}")
