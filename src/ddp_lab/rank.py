"""What a launcher on the supervisor's host starts: `boot.py ddp_lab.rank RUN_DIR`, with RANK and its kin set."""

import os
from pathlib import Path
from typing import NoReturn

from ddp_lab.keeper.process import Tether, keep
from ddp_lab.launchers.base import PROGRAM_VARIABLE, SUPERVISOR_VARIABLE
from ddp_lab.rank_process import work
from ddp_lab.runs.folder import RunFolder


def main(run_dir: str) -> NoReturn:
    path, supervisor = Path(run_dir), os.environ.pop(SUPERVISOR_VARIABLE, None)
    files, tether = RunFolder(path).rank(int(os.environ["RANK"])), Tether(int(supervisor) if supervisor else None)
    status = keep(lambda: work(path), files, tether, echo=PROGRAM_VARIABLE in os.environ)
    os._exit(status if status >= 0 else 128 - status)
