"""Samples one rank's main thread with py-spy, which reads its memory while it runs on."""

import json
import linecache
import os
import re
import shutil
import subprocess
import sysconfig
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddp_lab.analysis.sources.snapshot import RankSamples, Sample
from ddp_lab.core import processes

_INTERVAL_S, _PATIENCE_S = 0.25, 3.0
_GLOO_WORKER = "pt_gloo_runloop"  # a group has two such threads, which wake only for a collective
_COMMUNICATES = re.compile(
    r"torch/(distributed/(?!checkpoint/filesystem)|nn/parallel/distributed\.py|autograd/graph\.py)|deepspeed/comm/"
)
_WAITS_FOR_GPU = re.compile(r"synchronize\(|\.(item|cpu|tolist)\(")
_NO_PTRACE = (
    "No stacks: this user may not ptrace the ranks. Run this with sudo, or set the sysctl kernel.yama.ptrace_scope=0. "
    "A container needs the capability SYS_PTRACE (docker run --cap-add SYS_PTRACE)."
)


class _NoSample(Exception):
    """With a note for the user."""


def sample_rank(rank: int, pid: int, seconds: float) -> tuple[RankSamples, str | None]:
    """What was seen, and why no stack was, if none was."""
    deadline, before = time.monotonic() + seconds, _threads(pid)
    on_gpu = any(name.startswith("cuda") for name, _ in before)
    samples: list[Sample] = []
    failure = None
    while True:
        started = time.monotonic()
        try:
            samples.append(_sample(pid, on_gpu))
        except _NoSample as error:  # the rank may have changed its frames under the reader
            failure = str(error)
        if time.monotonic() >= deadline:
            break
        time.sleep(max(0.0, started + _INTERVAL_S - time.monotonic()))
    status, after = processes.status(pid), _threads(pid)
    groups = sum(name == _GLOO_WORKER for name, _ in after) // 2
    wakings = [sum(count for name, count in threads if name == _GLOO_WORKER) for threads in (before, after)]
    is_paused = status is not None and status.state == "T"
    seen = RankSamples(rank, pid, _folded(samples), is_paused, groups, wakings[0] != wakings[1])
    return seen, None if samples else failure


def spawn_index(pid: int) -> int | None:
    """The number that torch.multiprocessing.spawn gave that process, if it started it."""
    with suppress(_NoSample):
        for frame in (frame for thread in _dump(pid) for frame in thread["frames"]):
            if frame["name"] == "_wrap" and frame["filename"].endswith("torch/multiprocessing/spawn.py"):
                return next((int(each["repr"]) for each in frame["locals"] if each["name"] == "i"), None)
    return None


def _folded(samples: list[Sample]) -> list[tuple[Sample, int]]:
    """A thread that spins for its GPU is not caught running every time."""
    waiting = {sample[:2] for sample in samples if sample.is_waiting}
    return Counter(sample._replace(is_waiting=sample[:2] in waiting) for sample in samples).most_common()


def _threads(pid: int) -> list[tuple[str, int]]:
    """Each one's name, and how often it has gone to sleep."""
    threads = []
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(OSError):
            fields = dict(re.findall(r"^(\w+):\t(.*)", path.read_text(errors="replace"), re.MULTILINE))
            threads.append((fields.get("Name", ""), int(fields.get("voluntary_ctxt_switches", 0))))
    return threads


def _sample(pid: int, on_gpu: bool) -> Sample:
    threads = [thread for thread in _dump(pid) if thread["frames"]]
    main = next((each for each in threads if each["thread_name"] == "MainThread" or each["os_thread_id"] == pid), None)
    # Without threading's list of names, the first thread is known by its place, which is the last.
    if (main := main or (threads[-1] if threads else None)) is None:
        raise _NoSample(f"Process {pid} runs no Python code.")
    thread, frames = main, main["frames"]
    if frames[0]["name"] == "_engine_run_backward":  # on a GPU, a thread of autograd's runs the hooks
        hooks = (each for each in threads if each is not main and each["frames"][-1]["name"] != "_bootstrap")
        thread = next(hooks, main)
        frames = frames if thread is main else thread["frames"] + frames
    stack = tuple((frame["filename"], frame["line"], frame["name"]) for frame in frames)
    variables = zlib.crc32(json.dumps([frame["locals"] for frame in frames]).encode())  # they may hold secrets
    # CUDA waits by spinning, and torch lets go of the GIL for that.
    is_spinning = thread["active"] and not thread["owns_gil"]
    return Sample(stack, variables, _is_waiting(pid, stack, on_gpu) or (on_gpu and is_spinning))


def _is_waiting(pid: int, stack: tuple[tuple[str, int, str], ...], on_gpu: bool) -> bool:
    file, line, _ = next((frame for frame in stack if not frame[0].endswith("torch/_ops.py")), stack[0])
    if _COMMUNICATES.search(file):
        return True
    # The innermost frame calls native code. A thread's or a process's wait() is Python, and would be a frame itself.
    path = f"/proc/{pid}/root{file}" if file.startswith("/") else f"/proc/{pid}/cwd/{file}"
    source = linecache.getline(path, line) if os.path.isfile(path) else ""
    return ".wait()" in source or (on_gpu and _WAITS_FOR_GPU.search(source) is not None)


def _dump(pid: int) -> list[dict[str, Any]]:
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        raise _NoSample("No stacks: py-spy is not installed. Run `pip install py-spy`.")
    command = [program, "dump", "--nonblocking", "--json", "--locals", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_S)
        return json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        raise _NoSample(f"py-spy did not read process {pid} within {_PATIENCE_S:.0f} s.") from None
    except ValueError:
        said = done.stderr.strip() or done.stdout.strip()
        if re.search(r"permission denied|not permitted", said, re.IGNORECASE):
            raise _NoSample(_NO_PTRACE) from None
        reason = said.partition("\n")[0][:200]
        raise _NoSample(f"py-spy could not read process {pid}: {reason}") from None
