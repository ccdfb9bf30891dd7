"""Which code a process runs: a hash of its script, and of each module of the user's that it has imported."""

import functools
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from ddp_lab.core.frames import PLUMBING, WORKLOAD, distance

COMMAND_FILE = "command.json"  # in a run folder, for all its attempts
_MOST_FILES, _MOST_FILE_BYTES = 2000, 2**22  # so that a huge tree cannot hold up the first step
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "source")
_PIECE = r"""[^\s;&|()'"\0]+"""  # of a line of shell


def describe_code() -> dict[str, Any]:
    """Modules are named as they are imported, so that two checkouts of the same code agree.

    Installed libraries are left to their versions, but for the one that the script is part of.
    """
    # By name, since what torch.compile generates lies outside torch's folder.
    names = [name for name in list(sys.modules) if not name.startswith("torch.")]
    files = {name: file for name in names if (file := _source_file(sys.modules.get(name)))}
    main = files.pop("__main__", None)
    script = main if main and distance(main) != PLUMBING else None
    package = (sys.modules["__main__"].__package__ or "") if script else ""
    own = {
        name: file
        for name, file in sorted(files.items())
        if file != main  # multiprocessing gives it a second name
        and (distance(file) <= WORKLOAD or name.partition(".")[0] == package.partition(".")[0])
    }
    hashes = {name: _sha256(file) for name, file in list(own.items())[:_MOST_FILES]}
    directory = ""
    with suppress(OSError):  # it may have been removed
        directory = os.getcwd()
    return {
        "working_directory": directory,
        "script": script and os.path.join(directory, script),
        "script_sha256": script and _sha256(script),
        "modules": {name: digest[:16] for name, digest in hashes.items() if digest},
    }


def describe_command(words: Sequence[str], path: str | None) -> dict[str, str]:
    """The hashes of a command's own file and of the shell scripts among its words, which no rank imports."""
    hashes: dict[str, str] = {}
    pieces = [piece for word in words for piece in ([word] if os.path.isfile(word) else re.findall(_PIECE, word))]
    for before, word in zip(["", *pieces], pieces, strict=False):
        file = word if before and os.path.isfile(word) else shutil.which(word, path=path)
        if file and (before in _SHELLS or (not before and word.startswith(".")) or _is_shell_script(file)):
            name = os.path.basename(file)
            while name in hashes:
                name += "'"
            hashes[name] = _sha256.__wrapped__(file) or ""
    return hashes


def _is_shell_script(file: str) -> bool:
    with suppress(OSError), open(file, "rb") as source:
        return file.endswith((".sh", ".bash")) or bool(re.match(rb"#!.*\b(ba|da|k|z)?sh\b", source.readline(256)))
    return False


def _source_file(module: object) -> str | None:
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")  # getattr would make a lazy module load itself
    return file if isinstance(file, str) and not file.endswith((".so", ".pyc")) else None


@functools.cache  # a later edit changes nothing that has been imported
def _sha256(file: str) -> str | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(file):  # a pipe would block
            with open(file, "rb") as source:
                return hashlib.sha256(source.read(_MOST_FILE_BYTES)).hexdigest()
    return None
