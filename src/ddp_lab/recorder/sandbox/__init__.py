"""Lets a user's script run for a trial, as under `verify` and `tune`, without changing their files or their tracker.

    overlay     what Python writes, moves or removes happens in the run folder, and only the script sees it
    landlock    the kernel refuses any other write, such as a native library's or a shell command's
    caches      the few folders that are really filled
    trackers    experiment trackers are turned off, and uploads are refused

It needs no torch, and starts before the script's first line.
"""

import hashlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.recorder.sandbox import caches, landlock, trackers
from ddp_lab.recorder.sandbox.commands import guard_commands
from ddp_lab.recorder.sandbox.overlay import Overlay
from ddp_lab.recorder.sandbox.redirect import redirect

_FOLDER = "sandbox"
_OUTER_TMP_VARIABLE = "DDP_LAB_OUTER_TMPDIR"
_KERNELS = ("/proc", "/sys")


def enter(run_folder: Path) -> None:
    """For this process and all that it starts."""
    outer_tmp = os.environ.setdefault(_OUTER_TMP_VARIABLE, _outer_tmp())
    own_tmp = _own_tmp(run_folder, outer_tmp)
    own_tmp.mkdir(mode=0o700, exist_ok=True)
    if own_tmp.lstat().st_uid != os.getuid():
        raise PermissionError(f"{own_tmp} belongs to another user")
    os.environ["TMPDIR"], tempfile.tempdir = str(own_tmp), None
    real = [*_KERNELS, *map(os.path.realpath, (run_folder, own_tmp)), *caches.move_code_caches(outer_tmp)]
    hub = caches.open_hub_cache()
    starts = [*(f"{folder}/" for folder in real), *(start for own in hub.values() for start in own)]
    overlay = Overlay(os.path.realpath(run_folder / _FOLDER), starts)
    if landlock.is_available():
        landlock.allow_writes_only_in([*real, *hub, "/dev"])
        guard_commands(real)
    else:
        RunFolder(run_folder).add_unguarded_host(socket.gethostname())
    redirect(overlay)
    trackers.turn_off(own_tmp)


def clear(run_folder: Path) -> None:
    """Remove what the script has written."""
    for path in (run_folder / _FOLDER, _own_tmp(run_folder, _outer_tmp())):
        shutil.rmtree(path, ignore_errors=True)


def _outer_tmp() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def _own_tmp(run_folder: Path, outer_tmp: str) -> Path:
    """Not in the run folder: the path of a socket must be short, and its file system local."""
    return Path(outer_tmp, f"ddp_lab-{hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()[:12]}")
