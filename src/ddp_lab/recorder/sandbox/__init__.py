"""Lets a user's script run for a trial, as under `verify` and `tune`, without changing their files or their tracker.

    overlay     what Python writes, moves or removes happens in the run folder, and only the script sees it
    landlock    the kernel refuses any other write, such as a native library's or a shell command's
    trackers    experiment trackers are turned off, and uploads are refused

It needs no torch, and starts before the script's first line.
"""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from ddp_lab.recorder.sandbox import landlock, trackers
from ddp_lab.recorder.sandbox.overlay import Overlay
from ddp_lab.recorder.sandbox.redirect import redirect

_FOLDER = "sandbox"
_OUTER_TMP_VARIABLE = "DDP_LAB_OUTER_TMPDIR"
_SYSTEM = ("/dev", "/proc", "/sys")


def enter(run_folder: Path) -> None:
    """For this process and all that it starts."""
    outer_tmp = os.environ.setdefault(_OUTER_TMP_VARIABLE, _outer_tmp())
    own_tmp = _own_tmp(run_folder, outer_tmp)
    own_tmp.mkdir(mode=0o700, exist_ok=True)
    if own_tmp.lstat().st_uid != os.getuid():
        raise PermissionError(f"{own_tmp} belongs to another user")
    os.environ["TMPDIR"], tempfile.tempdir = str(own_tmp), None
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{outer_tmp}/torchinductor_{os.environ.get('USER', os.getuid())}")
    overlay = Overlay(os.path.realpath(run_folder / _FOLDER), [*_SYSTEM, *_writable(run_folder, own_tmp)])
    landlock.allow_writes_only_in(overlay.free)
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


def _writable(run_folder: Path, own_tmp: Path) -> list[str]:
    """Beside the lab's own folders, the caches of downloads and of compiled code."""
    setting, home = os.environ.get, os.path.expanduser("~")
    cache = setting("XDG_CACHE_HOME") or f"{home}/.cache"
    hub = setting("HF_HOME") or f"{cache}/huggingface"
    caches = [
        setting("HF_HUB_CACHE") or f"{hub}/hub",
        setting("HF_DATASETS_CACHE") or f"{hub}/datasets",
        setting("HF_MODULES_CACHE") or f"{hub}/modules",
        setting("HF_XET_CACHE") or f"{hub}/xet",
        f"{setting('TORCH_HOME') or f'{cache}/torch'}/hub",
        f"{cache}/torch/kernels",
        setting("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions",
        setting("TRITON_CACHE_DIR") or f"{home}/.triton",
        setting("CUDA_CACHE_PATH") or f"{home}/.nv",
        os.environ["TORCHINDUCTOR_CACHE_DIR"],
    ]
    # A variable that names the user's whole workspace must not open it.
    apart = [path for path in map(os.path.realpath, caches) if not Path.cwd().is_relative_to(path)]
    return [*map(os.path.realpath, (run_folder, own_tmp)), *apart]
