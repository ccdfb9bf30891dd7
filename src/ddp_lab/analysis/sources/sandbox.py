"""Parses dumps in processes of their own, each file under a cap on memory and on CPU time.

A pickle that loads no class still can ask for any amount of either, or overflow the C stack, in a few bytes.
"""

import gc
import gzip
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ddp_lab.analysis.sources.dump_file import Dump, parse_dump
from ddp_lab.core.errors import InvalidInput

MOST_BYTES = 64 * 2**20  # unpacked
GZIP = b"\x1f\x8b"
_SPARE_BYTES, _GROWTH = 64 * 2**20, 14  # a real dump takes up to ten times its size once it is loaded
_SPARE_S, _SLOWEST_BYTES_PER_S = 1.0, 2**21
_MOST_WORKERS, _FILES_A_WORKER = 4, 32
_TOO_COSTLY = "it takes far more time or memory than a dump of its size"


def parse_dumps(paths: Sequence[Path]) -> dict[Path, Dump | str]:
    """Each file's dump, or why it is none."""
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), len(paths) // _FILES_A_WORKER + 1)
    with ThreadPoolExecutor(workers) as pool:
        shares = pool.map(_parse_share, (paths[first::workers] for first in range(workers)))
        results = {path: result for share in shares for path, result in share}
    return {path: results[path] for path in paths}


def _parse_share(paths: Sequence[Path]) -> list[tuple[Path, Dump | str]]:
    results: list[Dump | str] = []
    command = [sys.executable, "-P", "-c", f"import {__name__} as sandbox; sandbox.serve()"]
    environ = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    while len(results) < len(paths):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ) as worker:
            assert worker.stdin and worker.stdout
            with worker.stdin:
                pickle.dump(paths[len(results) :], worker.stdin)
            try:
                while len(results) < len(paths):
                    results.append(_sharing_groups(pickle.load(worker.stdout)))
            except (EOFError, pickle.UnpicklingError):  # the next file has ended it
                results.append(_TOO_COSTLY)
    return list(zip(paths, results, strict=True))


def _sharing_groups(result: Dump | str) -> Dump | str:
    """Every rank lists the whole world, which would take memory by the square of its size."""
    if isinstance(result, Dump):
        result.groups = {name: sys.intern(ranks) for name, ranks in result.groups.items()}
    return result


def serve() -> None:
    """The worker: paths in, a result for each out."""
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for path in pickle.load(sys.stdin.buffer):
        sys.stdout.buffer.write(pickle.dumps(_parse_capped(path)))
        sys.stdout.buffer.flush()


def _parse_capped(path: Path) -> Dump | str:
    limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file).read(MOST_BYTES + 1)
        if (size := len(data)) > MOST_BYTES:
            return f"it is larger than {MOST_BYTES >> 20} MiB, the most for a dump"
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        cap = in_use + _SPARE_BYTES + _GROWTH * size
        resource.setrlimit(resource.RLIMIT_AS, (min([cap, *(limit for limit in limits if limit > 0)]), limits[1]))
        signal.setitimer(signal.ITIMER_PROF, _SPARE_S + size / _SLOWEST_BYTES_PER_S)  # its signal ends the process
        return parse_dump(data)
    except InvalidInput as error:
        return str(error)
    except OSError as error:
        return error.strerror or "it cannot be opened"
    except (MemoryError, RecursionError):
        return _TOO_COSTLY
    except Exception as error:  # malformed data can raise nearly anything
        return f"it is cut short or damaged ({type(error).__name__})"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
