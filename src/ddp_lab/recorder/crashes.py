"""Records the exception that ends a rank, before its peers can notice that it is gone."""

import os
import time
import traceback
from contextlib import suppress

from ddp_lab.recorder.frames import nearest_line
from ddp_lab.runs.folder import RankFiles
from ddp_lab.runs.records import Crash
from ddp_lab.secrets import Secrets


def record_crash(files: RankFiles, error: BaseException) -> None:
    now, scrub = time.time(), Secrets(os.environ).scrub
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    crash = Crash(
        time=now,
        error=scrub(f"{type(error).__name__}: {error}".removesuffix(": ")),
        traceback=scrub("".join(traceback.format_exception(error))),
        where=nearest_line(reversed(frames)),
    )
    with suppress(OSError):
        files.write(crash)
