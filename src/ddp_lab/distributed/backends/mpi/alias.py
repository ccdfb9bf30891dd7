"""Loads a shared library under another name.

mpi4py's wheel links to libmpi.so.12, which Debian and Ubuntu call libmpich.so.12. The ordinary cure, a symbolic link,
needs root or an LD_LIBRARY_PATH that was set before the user's own mpirun started this process. But the loader is
content with any loaded library that has the wanted name, even an empty one that only depends on the real one.
"""

import ctypes
import os
import struct

_HEADER, _SEGMENT, _ENTRY = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ"), struct.Struct("=qQ")
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 1, 5, 6, 14
_NULL_SYMBOL = bytes(24)


def load_as(real: str, alias: str) -> None:
    """Raises OSError if there is no library `real`."""
    descriptor = os.memfd_create(alias)  # stays open: the loader would take another file of this number for it
    os.write(descriptor, _empty_library(alias, needs=real))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _empty_library(name: str, needs: str) -> bytes:
    """A 64-bit ELF file: the header, three segments' headers, a symbol table, the dynamic section and its strings."""
    with open("/proc/self/exe", "rb") as interpreter:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    symbols = _HEADER.size + 3 * _SEGMENT.size
    dynamic = symbols + len(_NULL_SYMBOL)
    strings = dynamic + 5 * _ENTRY.size
    text = f"\0{name}\0{needs}\0".encode()
    entries = {_DT_SONAME: 1, _DT_NEEDED: len(name) + 2, _DT_STRTAB: strings, _DT_SYMTAB: symbols, _DT_NULL: 0}

    def segment(kind: int, start: int, end: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, end - start, end - start, alignment)

    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags, *sizes),
            segment(_PT_LOAD, 0, strings + len(text), os.sysconf("SC_PAGESIZE")),
            segment(_PT_DYNAMIC, dynamic, strings, 8),
            segment(_PT_GNU_STACK, 0, 0, 8),
            _NULL_SYMBOL,
            *(_ENTRY.pack(*entry) for entry in entries.items()),
            text,
        ]
    )
