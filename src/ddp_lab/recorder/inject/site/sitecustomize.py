"""Imported at the start of a watched interpreter, and of any that it starts. It hides its own traces."""

import contextlib
import importlib.util
import os
import runpy
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]

    # The environment may have a sitecustomize of its own, which this one has shadowed.
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = ours
    else:
        importlib.import_module("sitecustomize")

    # A job may start tools in any other Python, and they must run as if nobody watched.
    with contextlib.suppress(Exception):
        runpy.run_path(os.path.join(here, *[os.pardir] * 3, "core", "boot.py"))["load_package"]()
        importlib.import_module("ddp_lab.recorder.inject.process").start()


_start()
