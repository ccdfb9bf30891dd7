"""Puts the recorder into a user's unmodified script, and into any rank that it spawns."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

RUN_VARIABLE = "DDP_LAB_WATCH"  # PID:RUN_DIR, with the pid of the process that was launched


def become_script(arguments: Sequence[str], run_dir: Path) -> NoReturn:
    """Replace this process with a fresh interpreter that runs the script, as torchrun would.

    Python itself runs it, so `__main__`, sys.argv and tracebacks are its own. The recorder comes in
    through site/sitecustomize.py, which every interpreter below this one imports at its start.
    """
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), RUN_VARIABLE: f"{os.getpid()}:{run_dir}"}
    os.execve(sys.executable, [sys.executable, "-u", *arguments], environment)
