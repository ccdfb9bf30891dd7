"""Has the kernel refuse writes, through Landlock: from Linux 5.13 on, and without any privilege."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the system calls, on every architecture
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_AND_MAKE = 1 << 1, 0x1FF0
_REFER, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Below 1 where the kernel has none."""
    return int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION))


def is_available() -> bool:
    """Version 1 refuses every move between folders, also within those that may be written."""
    return version() >= 2


def allow_writes_only_in(paths: Iterable[str]) -> None:
    """For this thread, and all threads and processes that it starts."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if version() >= 3 else 0)
    rules = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0))
    for path in paths:
        with suppress(OSError):  # then it stays closed
            handle = os.open(path, os.O_PATH)
            own = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
            _libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", own, handle), 0)
            os.close(handle)
    _checked(_libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc.syscall(_RESTRICT_SELF, rules, 0))
    os.close(rules)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
