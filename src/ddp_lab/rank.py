"""What every launcher starts for each rank: `boot.py ddp_lab.rank RUN_DIR`, with RANK and its kin set."""

import json
import os
from pathlib import Path
from typing import NoReturn

from ddp_lab.keeper.process import keep
from ddp_lab.launchers.base import PROGRAM_VARIABLE, SUPERVISOR_VARIABLE
from ddp_lab.recorder.core import Recorder
from ddp_lab.runs.folder import RunFolder
from ddp_lab.watch import become_script


def main(run_dir: str) -> NoReturn:
    path, rank = Path(run_dir), int(os.environ["RANK"])
    supervisor, program = os.environ.pop(SUPERVISOR_VARIABLE, None), os.environ.pop(PROGRAM_VARIABLE, None)

    def work() -> int:
        if program is not None:
            become_script(json.loads(program), path)
        recorder = Recorder(path, rank, patient=True)
        from ddp_lab.runner import run_rank  # torch is loaded in the rank, not in its keeper

        return run_rank(path, recorder)

    status = keep(work, RunFolder(path).rank(rank), int(supervisor) if supervisor else None, echo=program is not None)
    os._exit(status if status >= 0 else 128 - status)
