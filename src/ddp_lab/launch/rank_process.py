"""The child of a parent agent: one of the lab's own ranks."""

import gc
import os
import sys
from pathlib import Path
from typing import NoReturn

from ddp_lab.recorder.core import Recorder


def work(path: Path) -> int:
    """Returns the exit status."""
    recorder = Recorder(path, int(os.environ["RANK"]), patient=True)
    gc.disable()  # imports make next to no garbage, so collecting would only slow them
    from ddp_lab.launch.runner import run_rank  # torch is loaded in the rank, not in its agent

    gc.freeze()
    gc.enable()
    return run_rank(path, recorder)


def main(run_dir: str) -> NoReturn:
    """For an agent that starts its rank in a fresh interpreter."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    status = work(Path(run_dir))
    sys.stdout.flush()
    os._exit(status)  # as after a fork: the teardown can wait for a collective forever
