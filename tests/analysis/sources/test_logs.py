"""`diagnose` on the output of jobs that ran without the lab.

The fixtures are real, from three or four ranks, with other paths put in. The other logs are written here, in the
formats of the programs that print them.
"""

import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import made_up_dumps
import pytest

from ddp_lab.analysis.sources import files
from ddp_lab.analysis.sources.logs import lines
from harness import call

LOGS = Path(__file__).parents[2] / "fixtures" / "logs"
PROGRESS = "".join(f"step {step} loss 1.5\n" for step in range(5))
REAL = {  # the first finding's kind, cause and ranks, and something that it says
    "torchrun_exception": ("crash", "exception", [1], "train.py:25: ValueError: sample 1337 has no label"),
    "torchrun_oom": ("crash", "out_of_memory", [1], "train.py:36"),
    "torchrun_segfault": ("crash", "signal", [1], "SIGSEGV at /srv/job/train.py:46"),
    "torchrun_stall": ("stall", None, [1], "diagnose --pid"),
    "torchrun_exit_early": ("missing_collective", None, [1], "train.py:72"),
    "torchrun_never_joins": ("rendezvous_failure", None, [1], "did not arrive"),
    "torchrun_restart": ("crash", "signal", [1], "SIGKILL"),
    "spawn_exception": ("crash", "exception", [1], "train.py:25"),
    "srun_label_torchrun_kill": ("crash", "signal", [3], "SIGKILL"),
    "srun_label_stall": ("stall", None, [1], "Timed out"),
    "srun_before_init": ("crash", "exception", [1], "missing.yaml"),
    "srun_time_limit": ("crash", "scheduler", [], "time limit"),
    "mpirun_tagged_kill": ("crash", "signal", [1], "SIGKILL"),
    "mpirun_stall": ("stall", None, [1], "Timed out"),
    "nccl_device_assert": ("crash", "exception", [1], "srcIndex < srcSelectDimSize"),
    "nccl_stall": ("stall", None, [2], "Last enqueued NCCL work: 9"),
    "lightning_kill": ("crash", None, [1], "disappeared"),
    # Rank 1 was at fault in these too, and the log cannot show it.
    "torchrun_wrong_shape": ("collective_mismatch", None, [], "ddp-lab watch"),
    "torchrun_extra_barrier": ("stall", None, [], "rank 1: failed in a collective at /srv/job/train.py:74"),
    "torchrun_printed_by_the_script": ("crash", "exception", [], "torchrun --tee 3"),
}


def real(name):
    return (LOGS / f"{name}.txt").read_text(encoding="utf-8")


def diagnosed(*paths):
    code, output = call("diagnose", *paths, "--format", "json")
    assert code in (0, 1), output
    result = json.loads(output)
    assert code == bool(result["findings"])
    return result


def verdict(result):
    return next(((each["kind"], each["cause"], each["ranks"]) for each in result["findings"]), None)


@pytest.fixture
def read(tmp_path):
    def read(content, *others):
        (tmp_path / "job.log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return diagnosed(tmp_path / "job.log", *others)

    return read


def traceback(rank, error, file="/srv/job/train.py"):
    text = f'Traceback (most recent call last):\n  File "{file}", line 7, in <module>\n    main()\n{error}\n'
    return text if rank is None else "".join(f"[rank{rank}]: {line}" for line in text.splitlines(keepends=True))


def lost(*ranks):
    error = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.1]:1"
    return "".join(traceback(rank, error) for rank in ranks)


def nccl(rank, text, day="1114"):
    return f"[rank{rank}]:[E{day} 22:14:00.000000000 ProcessGroupNCCL.cpp:1] {text}\n"


def timeout(rank, seq=9, op="ALLREDUCE", size=8, group="0", day="1114"):
    work = f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000)"
    status = f"at work sequence id: {seq} PG status: last enqueued work: {seq + 1}, last completed work: {seq - 1}"
    said = f"[Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 600001 milliseconds"
    return nccl(rank, said, day) + nccl(rank, f"[PG ID 0 PG GUID {group}(pg) Rank {rank}]  failure detected {status}")


def signalled(rank, enqueued, completed=8):
    said = f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}."
    return nccl(rank, f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal. {said}")


def cancelled(reason):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 {reason}***\n"


def placed(rank):
    return (
        f"n{rank}:{100 + rank}:1 [0] NCCL INFO ncclCommInitRank comm 0x1 rank {rank} nranks 3 cudaDev 0 - Init START\n"
    )


def called(rank, shape):
    call = f"CollectiveFingerPrint(SequenceNumber=4, OpType=ALLREDUCE, TensorShape=[{shape}], TensorDtypes=Float)"
    return traceback(rank, f"RuntimeError: Detected mismatch between collectives on ranks. Rank {rank} is running collective: {call}")  # fmt: skip  # noqa: E501


def lacks_id(rank, group=""):
    said = f"[{rank}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store"
    error = f"store->get('0') got error: wait timeout after 600000ms, keys: /default_pg/0//{group}cuda//0"
    return traceback(rank, f"torch.distributed.DistBackendError: {said} by key '0', but {error}")


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


CAUGHT = traceback(None, "ImportError: No module named 'apex'") + PROGRESS
ASSERT = "Indexing.cu:1553: indexSelect: block: [0,0,0], thread: [5,0,0] Assertion `srcIndex < size` failed.\n"
XID = "[81.5] NVRM: Xid (PCI:0000:3b:00): {}, pid={}, name=python, GPU has fallen off the bus.\n"
DEEPSPEED = "[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9\n"
RAY_WORKERS = "".join(
    f"(TrainController pid=9) - (ip=10.0.0.{rank}, pid=1{rank}) world_rank={rank}, local_rank=0, node_rank={rank}\n"
    for rank in range(3)
)
RAY_ERRORS = f"[Rank 0,2 Error Snippet]:\n{lost(None)}\n[Rank 1 Error Snippet]:\n{traceback(None, 'KeyError: 1')}"
MADE_UP = {
    "two ranks are behind, and one may be creating a communicator with the other": (
        timeout(0) + timeout(3) + signalled(1, 8) + signalled(2, 8),
        ("stall", None, [], "rank 2 is behind"),
    ),
    "one is behind, and may be creating a communicator with one that is silent": (
        timeout(0) + timeout(3) + signalled(1, 8),
        ("stall", None, [], "rank 1 is behind"),
    ),
    "two are behind, and one says that it was creating a communicator": (
        timeout(0) + timeout(3) + signalled(1, 8) + signalled(2, 8) + lacks_id(2, group="5//"),
        ("stall", None, [1], "rank 2: "),
    ),
    "all wait for rank 0 to create the first communicator": (
        lacks_id(1) + lacks_id(2),
        ("stall", None, [0], "ncclUniqueId"),
    ),
    "the first rank of another group is not named": (
        lacks_id(1, group="5//") + lacks_id(2, group="5//"),
        ("stall", None, [], "does not single out"),
    ),
    "srun ends the step after a task has failed": (
        cancelled("DUE TO TASK FAILURE ").replace("JOB 7", "STEP 7.0")
        + "srun: error: n1: task 1: Segmentation fault\nsrun: error: n1: tasks 0,2: Terminated\n",
        ("crash", "signal", [1], "SIGSEGV"),
    ),
    "Lightning on the second node": (
        "".join(f"Initializing distributed: GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/4\n" for rank in (3, 2))
        + PROGRESS * 200
        + "[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all other processes\n"
        + "Killed\n",
        ("crash", "signal", [3], "SIGKILL"),
    ),
    "DeepSpeed on several hosts": (
        prefixed(lost(0), "worker-0: ") + prefixed(traceback(1, "ValueError: bad"), "10.0.0.2: ") + DEEPSPEED,
        ("crash", "exception", [1], '"hosts": ["10.0.0.2"]'),
    ),
    "DeepSpeed tells of a kill, and a rank of its lost connection": (
        lost(0) + DEEPSPEED,
        ("unexplained_failure", None, [], "return code = -9"),
    ),
    "DeepSpeed on one host, where all ranks but one lost their connection": (
        "[INFO] [launch.py:158:main] nnodes=1, num_local_procs=3, node_rank=0\n" + lost(0, 1) + DEEPSPEED,
        ("crash", None, [2], "return code = -9"),
    ),
    "Ray Train": (
        RAY_WORKERS
        + prefixed("Error in training function:\n" + traceback(None, "KeyError: 1"), "(RayTrainWorker pid=11) ")
        + prefixed(RAY_ERRORS, "\x1b[36m(TrainController pid=9)\x1b[0m ")
        + traceback(None, "ray.train.WorkerGroupError: Training failed due to worker errors:", "/srv/job/driver.py")
        + RAY_ERRORS,
        ("crash", "exception", [1], "train.py:7: KeyError: 1"),
    ),
    "a worker of Ray Train dies": (
        RAY_WORKERS
        + "[Rank 1 Error Snippet]:\nA worker health check failed.\n"
        + traceback(None, "ray.train.WorkerGroupError: Training failed due to worker errors:", "/srv/job/driver.py"),
        ("unexplained_failure", None, [], "Rank 1 Error Snippet"),
    ),
    "Ray has left out a rank's lines as repeats": (
        prefixed(timeout(0, group="1"), "(Worker pid=10) ")
        + prefixed(timeout(2, group="1").replace("\n", " [repeated 2x across cluster]\n"), "(Worker pid=12, ip=n2) "),
        ("stall", None, [], "does not single out"),
    ),
    "only some lines end with a carriage return": (
        PROGRESS + (traceback(1, "ValueError: bad") + lost(0)).replace("\n", "\r"),
        ("crash", "exception", [1], "job.log:9: ValueError"),
    ),
    "only the word Killed tells": (PROGRESS * 200 + "Killed\n", ("crash", "exception", [], "job.log:1001: Killed")),
    "only MPICH tells": (
        PROGRESS * 200 + "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n",
        ("crash", "exception", [], "BAD TERMINATION"),
    ),
    "only the watchdog's monitor tells": (
        nccl(1, "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress"),
        ("crash", "exception", [], "got stuck"),
    ),
    "a rank waits and has not timed out yet": (
        timeout(0) + timeout(2) + signalled(1, 9),
        ("transport_stall", None, [], "~/.cache/torch"),
    ),
    "one size differs": (
        timeout(0) + timeout(1, size=9) + timeout(2),
        ("collective_mismatch", None, [1], "all_reduce of [9]"),
    ),
    "an all-to-all is uneven": (
        "".join(timeout(rank, op="ALLTOALL_BASE", size=rank // 2) for rank in range(3)),
        ("transport_stall", None, [], "alltoall"),
    ),
    "one rank is stuck where the others went on": (
        timeout(0) + timeout(1, seq=8) + timeout(2),
        ("stall", None, [], "SeqNum=8"),
    ),
    "the rank that is behind waits in another group": (
        timeout(0) + timeout(1, group="3") + signalled(1, 8) + timeout(2),
        ("stall", None, [], "does not single out"),
    ),
    "only the second node's log": (timeout(1), ("stall", None, [], "does not single out")),
    "two ranks are silent": (timeout(0, group="1") + timeout(3, group="1"), ("stall", None, [], "ranks 1, 2")),
    "the new backend's watchdog": (
        "".join(nccl(rank, f"Aborting process due to timeout on rank {rank} - timeout watchdog") for rank in (0, 2)),
        ("stall", None, [1], "Aborting"),
    ),
    "garbage after a timeout": (
        timeout(0) + timeout(2) + signalled(1, 8) + traceback(2, "ValueError: cannot convert float NaN to integer"),
        ("stall", None, [1], "waiting for rank 1"),
    ),
    "a device-side assert": (
        ASSERT * 99
        + nccl(1, "Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered")
        + timeout(0),
        ("crash", "exception", [1], "job.log:1: Indexing.cu"),
    ),
    "the script's own connection": (
        lost(0) + traceback(1, "ConnectionResetError: [Errno 104] Connection reset by peer") + lost(2),
        ("crash", "exception", [1], "Errno 104"),
    ),
    "an error in a loader's worker": (
        traceback(1, "KeyError: Caught KeyError in DataLoader worker process 0.")
        + traceback(1, "KeyError: 'x'", "/srv/job/data.py").replace("Traceback", "Original Traceback"),
        ("crash", "exception", [1], "data.py:7: KeyError: 'x'"),
    ),
    "a victim raises another error": (
        lost(0)
        + "[rank0]: During handling of the above exception, another exception occurred:\n"
        + traceback(0, "RuntimeError: training failed")
        + traceback(1, "ValueError: bad"),
        ("crash", "exception", [1], "ValueError"),
    ),
    "unused parameters": (
        traceback(1, "RuntimeError: Expected to have\nParameters which did not receive grad for rank 1: a.w, a.b")
        + lost(0, 2),
        ("unused_parameters", None, [1], "a.w, a.b"),
    ),
    "the debug mode's fingerprints": (
        called(0, "4") + called(1, "4") + called(2, "4, 2"),
        ("collective_mismatch", None, [2], "float[4, 2]"),
    ),
    "the cgroup's memory": (
        lost(0, 2)
        + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"
        + "srun: error: n1: task 1: Out Of Memory\nsrun: error: n2: tasks 0,2: Exited with exit code 1\n",
        ("crash", "out_of_memory", [1], '"n1"'),
    ),
    "preemption": (
        cancelled("DUE TO PREEMPTION ") + traceback(1, "RuntimeError: DataLoader worker is killed") + lost(0),
        ("crash", "scheduler", [], "preempted"),
    ),
    "a node fails": (
        timeout(0) + "srun: error: Node failure on n2\n" + cancelled("DUE TO NODE FAILURE, SEE SLURMCTLD LOG "),
        ("crash", "scheduler", [], '"hosts": ["n2"]'),
    ),
    "a crash, and then the time limit": (
        traceback(1, "ValueError: bad") + cancelled("DUE TO TIME LIMIT "),
        ("crash", "exception", [1], "TIME LIMIT"),
    ),
    "a hang, and then the time limit": (
        timeout(0) + timeout(2) + signalled(1, 8) + cancelled("DUE TO TIME LIMIT "),
        ("stall", None, [1], "TIME LIMIT"),
    ),
    "a GPU fails": (
        "".join(map(placed, range(3))) + XID.format(79, 102) + timeout(0) + timeout(1),
        ("crash", "exception", [2], '"hosts": ["n2"]'),
    ),
    "another process's Xid": (
        "".join(map(placed, range(3))) + XID.format(79, 5) + traceback(1, "ValueError: bad"),
        ("crash", "exception", [1], "Xid"),
    ),
    "only the kernel's log": (XID.format(79, "'<unknown>'"), ("crash", "exception", [], "Xid")),
    "Open MPI 5": (
        "".join(f"[prterun-n1-9@1,0]<stderr>: {line}\n" for line in lost(0).splitlines())
        + "prterun noticed that process rank 1 with PID 7 on node n2 exited on\nsignal 11 (Segmentation fault).\n",
        ("crash", "signal", [1], "SIGSEGV"),
    ),
    "tasks that are launchers": (
        lost(8) + "srun: error: n2: task 1: Killed\n",
        ("unexplained_failure", None, [], "task 1: Killed"),
    ),
    "the ranks' output is elsewhere": (
        "".join(line for line in real("torchrun_stall").splitlines(keepends=True) if not line.startswith("[rank")),
        ("unexplained_failure", None, [], "every node and rank"),
    ),
    "a caught error, and later a hang": (
        prefixed(CAUGHT, "0: ") + prefixed(timeout(0), "0: ") + timeout(2) + signalled(1, 8),
        ("stall", None, [1], "SeqNum=9"),
    ),
    "a caught error, and later a kill": (
        prefixed(CAUGHT, "[default0]:") + "E1114 22:14:00.0 9 api.py:1] failed (exitcode: -9) local_rank: 2 (pid: 5)\n",
        ("crash", "signal", [2], "SIGKILL"),
    ),
    "a caught error, and later the time limit": (
        CAUGHT + cancelled("DUE TO TIME LIMIT "),
        ("crash", "scheduler", [], "time limit"),
    ),
    "a progress bar overwrites the error": (
        traceback(1, "ValueError: bad\r 5%|#  | 1/20 [00:01<00:09, 3.2it/s]") + lost(0, 2),
        ("crash", "exception", [1], "ValueError: bad"),
    ),
    "another rank writes into the error's line": (
        traceback(1, "ValueError: bad").rstrip() + lost(0, 2),
        ("crash", "exception", [1], "ValueError: bad"),
    ),
    "a syntax error": (
        '  File "/srv/job/train.py", line 3\n    def f(:\n          ^\nSyntaxError: invalid syntax\n',
        ("crash", "exception", [], "train.py:3: SyntaxError"),
    ),
    "only the shell tells": (
        PROGRESS + "job.sh: line 9:  123 Segmentation fault      (core dumped) python train.py\n",
        ("crash", "exception", [], "job.log:6: job.sh"),
    ),
    "only Slurm tells": (
        PROGRESS + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n",
        ("crash", "out_of_memory", [], "job.log:6: slurmstepd"),
    ),
    "only faulthandler tells": (
        PROGRESS + "Fatal Python error: Bus error\n",
        ("crash", "exception", [], "Bus error"),
    ),
    "only DeepSpeed's launcher tells": (
        PROGRESS + DEEPSPEED,
        ("crash", "exception", [], "return code = -9"),
    ),
    "torchrun is told to stop": (
        "W1114 22:14:00.000 9 api.py:1] Received 15 death signal, shutting down workers\n" + lost(1),
        ("unexplained_failure", None, [], "15 death signal"),
    ),
}


@pytest.mark.parametrize("name", [*REAL, *MADE_UP])
def test_the_first_real_failure_is_found(name, read):
    text, (*expected, said) = MADE_UP.get(name) or (real(name), REAL[name])
    result = read(text)
    assert verdict(result) == tuple(expected)
    assert said in json.dumps(result["findings"][0])
    assert not re.search(r"step -1|hang_timeout_s|journal|checkpoint_every", json.dumps(result["findings"]))


@pytest.mark.parametrize(
    "text",
    [
        real("torchrun_healthy"),
        PROGRESS + traceback(None, "OSError: no luck") + PROGRESS,
        PROGRESS
        + "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__>\n"
        + traceback(None, "OSError"),
        PROGRESS + XID.format(13, 5),
        nccl(0, "Warning: destroy_process_group() was not called before program exit"),
        traceback(None, "OSError") + "Epoch [1/9] train_loss=0.3\n",
        PROGRESS * 200 + traceback(None, "OSError") + "another shard is done\n" * 400,
        PROGRESS + "sample: what(): is this\n",
        PROGRESS + "job.sh: line 9:  123 Killed                  nvidia-smi -l 5\n",
        "step 1 loss 0.4\ndone\n",
        "rank 0 of 4 is ready\n",
        "{'loss': '2.431', 'epoch': '0.2'}\n",
        "100%|####| 9/9 [00:01<00:00, 8.1it/s]\n",
        PROGRESS + "Killed\n" + PROGRESS,
        PROGRESS + "Killed\n" + "one more shard is done\n" * 400,
    ],
    ids=lambda text: text.splitlines()[-1][:24],
)
def test_a_healthy_log_gives_no_finding(text, read):
    assert read(text)["findings"] == []


def disturbed(text, rng):
    """With other ranks' progress bars, colours and stray bytes between and before its lines."""
    noise = [b"\x1b[32mINFO\x1b[0m saved\n", b"\xff\xfe\x00junk\n", b"\r 10%|#   | 1/10 [00:01<00:09]\r", b"\n", b""]
    parts = [b"start\n"]
    for line in text.encode().splitlines(keepends=True):
        before = rng.choice(noise)
        parts += [before if line.startswith(b"[rank") or before.endswith(b"\n") else b"", line]
    return b"".join(parts)


FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "carriage returns": lambda text: ("start\n" + text).replace("\n", "\r"),
    "carriage returns in UTF-16": lambda text: ("\n" + text).replace("\n", "\r").encode("utf-16"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 ").replace(": ", ":\xa0"),
    "timestamps": lambda text: prefixed(text, "[2026-01-02 03:04:05] "),
    "containerd": lambda text: prefixed(text, "2026-01-02T03:04:05.123456789+01:00 stderr F "),
    "docker compose": lambda text: prefixed(text, "trainer-1  | "),
    "kubectl": lambda text: prefixed(text, "[pod/job-0/main] 2026-01-02T03:04:05.123456789Z "),
    "colours": lambda text: re.sub(r"(?m)(\w+Error|Traceback|failed)", "\x1b[1;31m\\1\x1b[0m", text),
    "long": lambda text: "step 1 loss 0.5\n" * 70_000 + text + "bye\n" * 1000,
    "disturbed": lambda text: disturbed(text, random.Random(0)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(form, read):
    for name, expected in REAL.items():
        assert verdict(read(FORMS[form](real(name)))) == expected[:3], name


def test_a_cited_line_is_that_line_whatever_the_blocks(read, monkeypatch):
    text = "x\n" * 5000 + "\r50%" * 5000 + "\n" + real("torchrun_exception")
    number = 1 + next(index for index, line in enumerate(text.split("\n")) if "]: ValueError" in line)
    for size in (97, 1000, 4096, 2**20):
        monkeypatch.setattr(files, "_BLOCK_BYTES", size)
        assert f"job.log:{number}: ValueError" in read(text)["findings"][0]["evidence"][0]


def test_nodes_may_have_a_file_or_a_pod_each(tmp_path, read):
    nodes = [re.findall(rf"(?m)^{task}: (.*\n)", real("srun_label_torchrun_kill")) for task in (0, 1)]
    (folder := tmp_path / "nodes").mkdir()
    for task, own in enumerate(nodes):
        (folder / f"{task}.err").write_text("".join(own))
    (folder / "weights.pt").write_bytes(random.Random(0).randbytes(5000))
    (folder / "job.json").write_text('{"partition": "main"}')
    pods = read("".join(prefixed("".join(own), f"[pod/job-{task}/main] ") for task, own in enumerate(nodes)))
    assert pods["findings"][0]["hosts"] == ["job-1"]
    for result in (diagnosed(folder), pods):
        assert (verdict(result), len(result["attempts"])) == (("crash", "signal", [3]), 1)


def test_torchruns_folder_has_its_attempts_and_ranks(tmp_path):
    recorded = json.dumps({"message": {"message": "", "extraInfo": {"py_callstack": traceback(None, "KeyError: 1")}}})
    contents = {"0/0/stderr.log": lost(4), "0/1/stderr.log": traceback(5, "ValueError"), "1/0/error.json": recorded}
    for name, text in contents.items():
        (path := tmp_path / "none_x" / f"attempt_{name}").parent.mkdir(parents=True)
        path.write_text(text)
    assert [verdict(each) for each in diagnosed(tmp_path)["attempts"]] == [("crash", "exception", [r]) for r in (4, 5)]
    for local, text in enumerate([timeout(0, group="1"), timeout(1, group="1"), ""]):
        (path := tmp_path / "none_y" / "attempt_0" / str(local) / "stderr.log").parent.mkdir(parents=True)
        path.write_text(text)
    assert verdict(diagnosed(tmp_path / "none_y")) == ("stall", None, [2])


@pytest.mark.parametrize(
    "names",
    [
        ("torchrun_exception", "torchrun_stall"),
        ("torchrun_oom", "torchrun_exception", "torchrun_segfault"),
        ("srun_time_limit", "srun_label_stall"),
        ("mpirun_tagged_kill", "mpirun_stall"),
        ("srun_label_stall", "srun_label_stall"),
    ],
)
def test_attempts_stay_apart_in_one_log_and_in_several(names, tmp_path, read):
    (folder := tmp_path / "logs").mkdir()
    for number, name in enumerate(names, start=9):
        (folder / f"slurm-{number}.out").write_text(real(name))
    for result in (read("".join(map(real, names))), diagnosed(folder)):
        assert [verdict(each) for each in result["attempts"]] == [REAL[name][:3] for name in reversed(names)]


def test_a_failure_that_the_job_got_over_is_told_as_that(read):
    result = read(real("torchrun_exception").partition("\nTraceback")[0] + "\n" + PROGRESS)
    assert verdict(result) == ("crash", "exception", [1])
    assert "started again" in result["notes"][0]


def test_dumps_join_only_the_log_of_their_job(tmp_path, read):
    job = made_up_dumps.data_parallel()
    job.sleeps = {2: 4}
    dumps = job.dumps()
    (folder := tmp_path / "dumps").mkdir()
    made_up_dumps.write(folder, dumps)
    stuck = next(each["collective_seq_id"] for each in dumps[0]["entries"] if each["state"] != "completed")
    joined = read(timeout(0, stuck), folder)
    assert (verdict(joined), len(joined["attempts"])) == (("stall", None, [2]), 1)
    for other in (timeout(0, stuck + 99), timeout(0, stuck, day="0301"), traceback(1, "ValueError")):
        apart = read(other, folder)["attempts"]
        assert [2 in verdict(each)[2] for each in apart] == [False, True]


def test_the_log_tells_what_the_dumps_leave_open(tmp_path, read):
    job = made_up_dumps.data_parallel()
    job.sleeps = {2: 4}
    made_up_dumps.write(tmp_path / "three", job.dumps(), without=(2,))
    [alone] = diagnosed(tmp_path / "three")["findings"]
    assert (alone["ranks"], "no record of rank 2" in alone["message"]) == ([], True)
    assert verdict(read("".join(timeout(rank, 4) for rank in (0, 1, 3)), tmp_path / "three")) == ("stall", None, [2])
    log = "".join(timeout(rank, 4) for rank in (0, 1, 3)) + signalled(2, 3, 3)
    assert verdict(read(log, tmp_path / "three")) == ("stall", None, [2])

    job.sleeps = {1: 0, 2: 0}
    made_up_dumps.write(tmp_path / "young", job.dumps())
    log = timeout(0, 1) + timeout(3, 1) + signalled(1, 0, 0) + signalled(2, 0, 0)
    assert verdict(read(log, tmp_path / "young")) == ("stall", None, [])
    assert verdict(read(log + lacks_id(2, group="5//"), tmp_path / "young")) == ("stall", None, [1])


def test_a_json_dump_may_be_in_utf_16(tmp_path):
    job = made_up_dumps.data_parallel()
    job.sleeps = {2: 4}
    for path in made_up_dumps.write(tmp_path, job.dumps(), as_json=True):
        path.write_bytes(path.read_text().encode("utf-16"))
    assert verdict(diagnosed(tmp_path)) == ("stall", None, [2])


def test_a_run_folder_is_read_alone():
    code, output = call("diagnose", LOGS.parent / "format_1", LOGS / "nccl_stall.txt")
    assert (code, "holds a run of the lab" in output, "nccl_stall.txt" in output) == (2, True, True)


def test_standard_input_is_read_without_torch():
    script = "import sys; from ddp_lab.cli.main import main; print(main(['diagnose']), 'torch' in sys.modules)"
    log = gzip.compress(real("torchrun_exception").encode())
    output = subprocess.run([sys.executable, "-c", script], input=log, capture_output=True, timeout=60).stdout.decode()
    assert output.startswith("error: crash: Rank 1 failed")
    assert "rank 1 in standard input:" in output
    assert output.endswith("1 False\n")


@pytest.mark.parametrize("options", [(), ("--format", "json")])
def test_quoted_lines_keep_no_secret_and_no_control_character(tmp_path, options):
    token = "hf_" + "aB3dE" * 7
    error = f"ValueError: \x1b]0;title\x07 \u202e [bold] https://me:hunter2pw@example.com {'x' * 205} {token}"
    error += "\n-----BEGIN PRIVATE KEY-----" + f"\n{'aB3dE' * 12}" * 20
    (tmp_path / "job.log").write_text(traceback(1, error) + lost(0), encoding="utf-8")
    code, output = call("diagnose", tmp_path / "job.log", *options)
    assert code == 1
    assert "x1b]0;title" in output
    assert "[bold]" in output
    assert not re.search(r"hunter2pw|aB3dE|[\x07\x1b\u202e]|\\u001b", output)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (random.Random(0).randbytes(9000), "neither"),
        (b"name,loss\nadam,0.5\n" * 9, "neither"),
        (gzip.compress(bytes(2**24)), "neither"),
        (gzip.compress(b"a" * 2**20, 1) * 70, "over 64 MiB long"),
    ],
    ids=["empty", "random", "table", "zeros", "one line"],
)
def test_what_is_no_log_is_refused_by_name(tmp_path, content, reason):
    (tmp_path / "job.log").write_bytes(content)
    code, output = call("diagnose", tmp_path / "job.log")
    assert (code, "job.log" in output, reason in output) == (2, True, True)
    code, output = call("diagnose", tmp_path)
    assert (code, "holds no run, log or dump, only job.log" in output) == (2, True)


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "job.log", "wb") as file:
        file.write(PROGRESS.encode())
        file.truncate(lines.MOST_BYTES + 1)
    assert "job.log holds over 8 GiB" in call("diagnose", tmp_path / "job.log")[1]
    assert "nothing cannot be read: No such file" in call("diagnose", tmp_path / "nothing")[1]
    monkeypatch.setattr(files, "MOST_FILES", 0)
    assert "holds over 0 files" in call("diagnose", tmp_path)[1]


def test_what_was_not_read_is_said(read, monkeypatch):
    packed = gzip.compress((real("torchrun_exception") + random.Random(0).randbytes(30_000).hex()).encode())
    cut = read(packed[:-5000])
    assert (verdict(cut), "cut short" in cut["notes"][0]) == (("crash", "exception", [1]), True)
    monkeypatch.setattr(files, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(lines, "_MOST_READ_LINES", 1000)
    for name in ("torchrun_exception", "srun_before_init", "mpirun_tagged_kill"):
        for after in ("", CAUGHT * 1000):
            full = read(CAUGHT * 1000 + real(name) + after)
            assert (verdict(full), "only skimmed" in full["notes"][-1]) == (REAL[name][:3], True), name


def test_dumps_may_be_gzipped(tmp_path):
    job = made_up_dumps.data_parallel()
    job.sleeps = {2: 4}
    made_up_dumps.write(tmp_path, job.dumps())
    for path in list(tmp_path.iterdir()):
        path.write_bytes(gzip.compress(path.read_bytes()))
        packed = path.rename(f"{path}.gz")
    (tmp_path / "trace_9.gz").write_bytes(packed.read_bytes() + gzip.compress(bytes(2**20), 1) * 70)
    result = diagnosed(tmp_path)
    assert (verdict(result), "larger than 64 MiB" in result["notes"][0]) == (("stall", None, [2]), True)


def mutated(text, rng):
    parts = text.splitlines(keepends=True)
    for _ in range(rng.randrange(1, 8)):
        at, other = rng.randrange(len(parts)), rng.choice(parts)
        number = rng.choice(["0", "1", "2", "-1", "64", "777", "9" * 7, "9" * 5000, "\u0663", "\u00b2"])
        parts[at] = rng.choice(
            [
                "",
                other * rng.randrange(3),
                other[: rng.randrange(40)] + rng.choice(["Aa", "a.", 'File "', "srun: ", "1 "]) * 4000 + "!\n",
                parts[at][: rng.randrange(80)] + other[rng.randrange(80) :],
                re.sub(r"\d+", lambda found: rng.choice([found[0], number]), parts[at]),  # noqa: B023
                parts[at].replace(" ", rng.choice(["\0", "\r", "\x1b[", " " * 99]), 1),
            ]
        )
    return "".join(parts)


def test_no_mangled_log_ends_in_a_traceback(tmp_path):
    rng, texts = random.Random(0), [*map(real, REAL), *(text for text, _ in MADE_UP.values())]
    for _ in range(400):
        (tmp_path / "job.log").write_text(mutated("".join(rng.sample(texts, rng.randrange(1, 3))), rng), "utf-8")
        assert call("diagnose", tmp_path / "job.log", "--format", "json")[0] in (0, 1, 2)


def test_a_log_that_is_cut_anywhere_blames_no_other_rank(tmp_path):
    rng = random.Random(0)
    for name in REAL:
        parts = real(name).splitlines(keepends=True)
        for at in rng.sample(range(len(parts)), min(len(parts), 6)):
            for kept in (parts[:at], parts[at:]):
                (tmp_path / "job.log").write_text(PROGRESS + "".join(kept), "utf-8")
                found = verdict(diagnosed(tmp_path / "job.log"))
                assert not found or found[2] in ([], REAL[name][2] or [1]), (name, at)
