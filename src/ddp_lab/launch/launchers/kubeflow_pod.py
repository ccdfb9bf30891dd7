"""The first process in a TrainJob's pod: `kubeflow_pod COMMAND...` runs the job once, and keeps the pod's output.

JobSet restarts a failed container, up to six times in all, and then deletes the pods with their logs. A TrainJob can
change neither. So a restart that finds its job failed fails again at once, and the log also goes to the volume.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ddp_lab.core.runs.folder import JOB_FILE, RunFolder
from ddp_lab.core.secrets import Secrets
from ddp_lab.launch.launchers.base import JOB_VARIABLE

UID_VARIABLE = "DDP_LAB_TRAINJOB_UID"  # the same after a restart, and another when the manifest is applied anew
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_MOST_BYTES = 2**16  # of a line, and of a log that is shown again


def main(command: Sequence[str]) -> int:
    parcel = json.loads(os.environ[JOB_VARIABLE])
    try:
        folder = _own_folder(Path(parcel["folder"]), os.environ[UID_VARIABLE])
    except OSError as error:
        sys.exit(f"error: Cannot write to {error.filename}: {error.strerror}. Let the pods' user write to the volume.")
    log = folder.node_log(int(os.environ.get("JOB_COMPLETION_INDEX", 0)))
    if (folder.path / JOB_FILE).exists():  # no rank starts, and so none writes this, before all pods are there
        return _repeat_verdict(folder, log)
    os.environ[JOB_VARIABLE] = json.dumps(parcel | {"folder": str(folder.path)})
    return _run(command, log)


def _own_folder(wanted: Path, uid: str) -> RunFolder:
    """`wanted`, `wanted-2` and so on: all pods choose alike. A job that was suspended or evicted gets the next."""
    for number in itertools.count(1):
        folder = RunFolder(wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}"))
        folder.refresh()
        mark = folder.path / f".trainjob-{uid}"
        if not (folder.path / JOB_FILE).exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            mark.touch()
            break
        result = folder.read_result()
        if mark.exists() and not (result and result.status == "interrupted"):
            break
    return folder


def _repeat_verdict(folder: RunFolder, log: Path) -> int:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _MOST_BYTES))
        print(file.read().decode(errors="replace"))
    result = folder.read_result()
    ending = f"its result is {result.status}" if result else "it left no result"
    print(
        f"ddp_lab: Kubernetes has restarted this container, but the job has run already, and {ending}. "
        f"See {folder.path}. To run it again, delete the TrainJob and apply it anew."
    )
    return 0 if result and result.status == "passed" else 1


def _run(command: Sequence[str], log: Path) -> int:
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: process.send_signal(received))
    assert process.stdout is not None
    copying = threading.Thread(target=_copy, args=(process.stdout.fileno(), log), daemon=True)
    copying.start()
    status = process.wait()
    copying.join(5)  # a process that outlives the command may hold the pipe open
    return status if status >= 0 else 128 - status


def _copy(source: int, log: Path) -> None:
    """The pod's own log gets the output as it is. The volume gets whole lines, without secrets."""
    secrets, rest = Secrets(os.environ), b""
    while True:
        chunk = os.read(source, _MOST_BYTES)
        with suppress(OSError):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        rest += chunk
        end = max(map(rest.rfind, b"\r\n")) + 1 if chunk and len(rest) < 2 * _MOST_BYTES else len(rest)
        lines, rest = rest[:end], rest[end:]
        with suppress(OSError), log.open("a", encoding="utf-8") as file:
            file.write(secrets.scrub(lines.decode(errors="replace")))
        if not chunk:
            return


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
