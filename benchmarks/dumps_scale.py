"""How long `ddp-lab diagnose` takes on flight-recorder dumps of more and more ranks, beside torchfrtrace.

The job has groups of 8 for tensor parallelism and data parallelism across them. Its last rank has stalled. The rings
are full and have not wrapped, since torchfrtrace gives up early where they begin at different calls.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FRAMES = [
    {"name": "forward", "filename": f"/env/site-packages/torch/nn/modules/part{depth}.py", "line": depth}
    for depth in range(11)
]
LINES = [{"name": "main", "filename": "/job/train.py", "line": line} for line in range(10)]
AHEAD = 20  # what the other hosts have queued, from the stalled call on


def dump_of(rank: int, ranks: int, entries: int) -> dict[str, object]:
    node = rank // 8
    groups = {
        "0": range(ranks),
        f"{1 + node}": range(8 * node, 8 * node + 8),
        f"dp{rank % 8}": range(rank % 8, ranks, 8),
    }
    names, counts, listed = list(groups), [0, 0, 0], []
    stalled_at = entries - AHEAD
    for index in range(stalled_at + (0 if rank == ranks - 1 else AHEAD)):
        group = 0 if index % 10 == 0 else 2 if index % 5 == 0 else 1
        counts[group] += 1
        size, created, is_done = 1024 * (1 + index % 10), 1_700_000_000 * 10**9 + index * 10**6, index < stalled_at
        listed.append(
            {
                "frames": [*FRAMES, LINES[index % 10]],
                "record_id": index,
                "pg_id": group,
                "process_group": (names[group], "undefined" if group else "default_pg"),
                "thread_name": "python",
                "thread_id": "1",
                "collective_seq_id": counts[group],
                "p2p_seq_id": 0,
                "op_id": counts[group],
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": created,
                "input_sizes": [[8, size]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[8, size]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if is_done else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": created + 10**5 if is_done else None,
                "retired": is_done,
                "timeout_ms": 600_000,
                "is_p2p": False,
            }
        )
    config = {
        name: {"name": name, "desc": "default_pg" if name == "0" else "undefined", "ranks": str(list(members))}
        for name, members in groups.items()
    }
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": listed}


def measure(command: list[str]) -> tuple[str, bytes]:
    started = time.monotonic()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)  # the usage includes the processes that it waited for
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        cost = f"{time.monotonic() - started:6.1f} s, CPU {usage.ru_utime + usage.ru_stime:6.1f} s"
        return f"{cost}, {usage.ru_maxrss / 1024:6.0f} MiB, exit status {process.returncode}", output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024], help="multiples of 8")
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--torchfrtrace-up-to", type=int, default=64, metavar="RANKS")
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(ranks):
                Path(folder, f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank, ranks, options.entries), 2))
            cost, output = measure([sys.executable, "-m", "ddp_lab", "diagnose", folder, "--format", "json"])
            blamed = json.loads(output)["findings"][0]["ranks"]
            print(f"{ranks:5} ranks  diagnose      {cost}, blames {blamed}", flush=True)
            if ranks <= options.torchfrtrace_up_to:
                tool = "torch.distributed.flight_recorder.fr_trace"
                print(f"{ranks:5} ranks  torchfrtrace  {measure([sys.executable, '-m', tool, folder])[0]}", flush=True)


if __name__ == "__main__":
    main()
