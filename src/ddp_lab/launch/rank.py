"""What a launcher on the supervisor's host starts: `boot.py ddp_lab.launch.rank RUN_DIR`, with RANK and its kin set."""

import json
import os
from pathlib import Path
from typing import NoReturn

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.launch.agent.parent import ParentControl, run_as_child
from ddp_lab.launch.agent.sidecar import start_sidecar
from ddp_lab.launch.launchers.base import PROGRAM_VARIABLE, SUPERVISOR_VARIABLE
from ddp_lab.launch.rank_process import work
from ddp_lab.recorder.inject import Watch, become_script


def main(run_dir: str) -> NoReturn:
    path, supervisor = Path(run_dir), os.environ.pop(SUPERVISOR_VARIABLE, None)
    files = RunFolder(path).rank(int(os.environ["RANK"]))
    if program := os.environ.pop(PROGRAM_VARIABLE, None):
        start_sidecar(files)
        become_script(json.loads(program), Watch(run_dir, placed_by_lab=True))
    status = run_as_child(lambda: work(path), files, ParentControl(int(supervisor) if supervisor else None))
    os._exit(status if status >= 0 else 128 - status)
