"""What every launcher starts for each rank: `boot.py ddp_lab.rank RUN_DIR`, with RANK and its kin set."""

import os
from pathlib import Path
from typing import NoReturn

from ddp_lab.keeper import keep
from ddp_lab.launchers.base import SUPERVISOR_VARIABLE
from ddp_lab.runs.folder import RunFolder


def main(run_dir: str) -> NoReturn:
    path = Path(run_dir)

    def work() -> int:
        from ddp_lab.runner import run_rank  # torch is loaded in the rank, not in its keeper

        return run_rank(path)

    supervisor = os.environ.get(SUPERVISOR_VARIABLE)
    status = keep(work, RunFolder(path).rank(int(os.environ["RANK"])), int(supervisor) if supervisor else None)
    os._exit(status if status >= 0 else 128 - status)
