"""A running job is diagnosed from outside, and lives on."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from ddp_lab.analysis.diagnosis.rules import assess
from ddp_lab.analysis.sources.snapshot import Member, RankSamples, Sample, Snapshot, is_snapshot, save_snapshot
from ddp_lab.analysis.sources.stacks import read_snapshots, reading_of
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.launch.live import ras, sampling
from ddp_lab.launch.live.look import look
from ddp_lab.launch.live.ranks import find_job
from harness import FIXTURES, call, wait_for

pytestmark = pytest.mark.timeout(120)

# A launcher without torch. Each rank is below a shell and has a worker, and all but rank 1 wait for a work.
LAUNCHER = """
import os, subprocess, sys, time, _thread, types
if "LOCAL_RANK" not in os.environ:
    for rank in sys.argv[1:]:
        ids = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
        meeting = dict(MASTER_ADDR="localhost", MASTER_PORT="1", TORCHELASTIC_RUN_ID=str(os.getpid()))
        subprocess.Popen(["sh", "-c", f"{sys.executable} -S {__file__}; :"], env=os.environ | ids | meeting)
    time.sleep(100)
elif os.fork() == 0:
    time.sleep(100)
(lock := _thread.allocate_lock()).acquire()
work = types.SimpleNamespace(wait=lock.acquire)
os.write(1, b"up\\n")
if os.environ["RANK"] == "1":
    time.sleep(100)
work.wait()
"""
# As Lightning does it: the first rank starts the script again. It also has a helper, and each rank a worker.
LIGHTNING = """
import os, subprocess, sys, time
if "LOCAL_RANK" not in os.environ:
    os.environ.update(NODE_RANK="1", WORLD_SIZE="6", LOCAL_RANK="0", MASTER_ADDR="localhost", MASTER_PORT="1")
    for local in sys.argv[1:]:
        subprocess.Popen([sys.executable, "-S", os.path.abspath(__file__)], env=os.environ | {"LOCAL_RANK": local})
    subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(100)"], env=os.environ | {"LOCAL_RANK": "5"})
if os.fork():
    os.write(1, b"up\\n")
time.sleep(100)
"""
# In a file of torch's name. Each rank forks a worker, which has the same stack.
SPAWN = """
import os, time
def _wrap(i):
    if os.fork():
        os.write(1, b"up\\n")
    time.sleep(100)
for number in range(2):
    os.fork() or _wrap(number)
time.sleep(100)
"""


def finding_of(reading):
    ranks = [reading.ranks.get(rank) or RankEvidence(rank) for rank in range(reading.world_size)]
    return next(iter(assess(Evidence(ranks, reading.ending))[0]), None)


def verdict(*snapshots):
    finding = finding_of(reading_of(snapshots))
    return finding and (finding.kind, finding.ranks)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*command, **options):
        started.append(subprocess.Popen([sys.executable, *map(str, command)], cwd=tmp_path, **options))
        return started[-1]

    yield start
    for process in started:
        with process, suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


@pytest.fixture
def launch(start, tmp_path):
    (tmp_path / "job.py").write_text(LAUNCHER)

    def launch(*ranks, **environ):
        launcher = start("-S", "job.py", *ranks, stdout=subprocess.PIPE, env=os.environ | environ)
        assert [launcher.stdout.readline() for _ in ranks] == [b"up\n"] * len(ranks)
        family = psutil.Process(launcher.pid).children(recursive=True)
        wait_for(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in family))
        return launcher.pid

    return launch


def test_under_torchrun_a_slow_job_is_told_from_one_that_hangs_which_then_lives_on(start, tmp_path):
    script = FIXTURES / "scripts" / "plain_hang.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ("--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1])
    os.mkfifo(tmp_path / "go")
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    torchrun = start("-m", "torch.distributed.run", *meeting, "--nproc-per-node", 2, script, env=environ)
    wait_for((tmp_path / "step1").exists)
    seen = look(torchrun.pid, seconds=2.5)
    assert [(rank.gloo_groups, rank.gloo_worked) for rank in seen.ranks] == [(1, True)] * 2
    slow = reading_of([seen])
    assert finding_of(slow) is None
    assert "made progress" in slow.notes[0]

    (tmp_path / "hang").touch()
    wait_for((tmp_path / "hangs").exists)
    code, output = call("diagnose", "--pid", torchrun.pid, "--format", "json")
    [finding] = json.loads(output)["findings"]
    line = next(number for number, text in enumerate(script.read_text().splitlines(), 1) if "# a pipe" in text)
    assert (code, finding["kind"], finding["ranks"]) == (1, "stall", [1])
    assert finding["where"].endswith(f"plain_hang.py:{line}")
    (tmp_path / "go").write_text("")
    assert torchrun.wait(60) == 0


def test_any_process_of_a_job_leads_to_its_ranks_and_to_no_other_jobs(launch):
    launcher, other = launch(0, 1, 2, SLURM_JOB_ID=f"test{os.getpid()}"), launch(0, 2)
    job = find_job(launcher)
    assert list(job.ranks) == [0, 1, 2]
    assert all(rank.parent().parent().pid == launcher for rank in job.ranks.values())
    assert all(find_job(each.pid) == job for each in psutil.Process(launcher).children(recursive=True))
    assert verdict(look(other, seconds=0)) == ("missing_collective", [1])
    with pytest.raises(InvalidInput, match=r"runs \d jobs"):
        find_job(os.getpid())


def test_a_step_beside_the_job_finds_it_by_slurms_number(launch, start):
    number = {"SLURM_JOB_ID": f"test{os.getpid()}"}
    step = {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    job = find_job(launch(0, 1, 2, SLURM_STEP_ID="0", **step, **number))  # as `srun torchrun`
    assert job.world_size == 3
    code = "import os, ddp_lab.launch.live.ranks as r; print(r.find_job(os.getpid()).name)"
    beside = start("-c", code, env=os.environ | number | step | {"SLURM_STEP_ID": "1"}, stdout=subprocess.PIPE)
    assert beside.stdout.read().decode().strip() == job.name


def test_the_ranks_that_lightning_starts_are_found_from_any_of_its_processes(start, tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    first = start("-S", "train.py", 2, stdout=subprocess.PIPE)
    assert [first.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
    job = find_job(first.pid)
    assert (list(job.ranks), job.world_size, job.exited) == ([3, 5], 6, [4])
    assert (job.ranks[3].pid, job.ranks[5].environ()["LOCAL_RANK"]) == (first.pid, "2")
    assert all(find_job(each.pid) == job for each in psutil.Process(first.pid).children(recursive=True))


@pytest.mark.parametrize(("node", "expected"), [(None, ([0, 1], 2)), ("1", ([2, 3], 4))])
def test_the_ranks_of_a_spawn_are_found_also_below_a_task_of_srun(start, tmp_path, node, expected):
    (script := tmp_path / "torch" / "multiprocessing" / "spawn.py").parent.mkdir(parents=True)
    script.write_text(SPAWN)
    task = {"SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0"}
    told = task | {"SLURM_PROCID": node, "SLURM_NODEID": node} if node else {}
    code = f"import os, subprocess, sys; subprocess.run([sys.executable, '-S', '{script}'], env=os.environ | {told})"
    wrapper = start("-Sc", code, stdout=subprocess.PIPE)
    assert [wrapper.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
    job = find_job(wrapper.pid)
    assert (list(job.ranks), job.world_size) == expected
    assert all(rank.parent().ppid() == wrapper.pid for rank in job.ranks.values())
    assert all(find_job(each.pid) == job for each in psutil.Process(wrapper.pid).children(recursive=True))


def test_a_process_that_is_no_job_is_refused(start):
    with pytest.raises(InvalidInput, match="is no rank"):
        find_job(start("-S", "-c", "import time; time.sleep(100)").pid)
    for pid in (2**22 + 1, -1, 2**70):
        with pytest.raises(InvalidInput, match="no process"):
            find_job(pid)


def test_without_ptrace_it_says_how_to_get_it_and_uses_the_rest(launch, tmp_path, monkeypatch):
    launcher = launch(0, 1, 2)
    assert verdict(look(launcher, seconds=0)) == ("stall", [1])
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied: Try running again' >&2; exit 1\n")
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setattr(sampling.sysconfig, "get_path", lambda _: str(tmp_path))
    blind = look(launcher, seconds=0)
    assert verdict(blind) is None
    assert "SYS_PTRACE" in blind.notes[0]
    (stopped := find_job(launcher).ranks[2]).send_signal(signal.SIGSTOP)
    wait_for(lambda: stopped.status() == psutil.STATUS_STOPPED)
    assert verdict(look(launcher, seconds=0)) == ("stall", [2])


def test_ras_is_asked_only_if_every_listener_on_its_port_is_the_jobs(start):
    rank = {"rank": 0, "host": "10.0.0.1", "pid": 7, "collective_counts": {"AllReduce": 3, "Reduce": 0}}
    lost = {"rank": 1, "host": "10.0.0.2", "pid": 8}
    answer = {"communicators": [{"hash": "0x1", "secondary_hash": "", "ranks": [rank], "missing_ranks": [lost]}]}

    def serve(text):
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"OK\nOK\n" + text.encode())

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        setting = f"localhost:{(port := server.getsockname()[1])}"
        threading.Thread(target=serve, args=[json.dumps(answer)], daemon=True).start()
        assert ras.ask_ras([os.getpid()], setting) == [
            [Member("10.0.0.1", 7, {"AllReduce": 3}), Member("10.0.0.2", 8, None)]
        ]
        threading.Thread(target=serve, args=["Job summary"], daemon=True).start()
        with pytest.raises(ras.RasError, match="did not answer in JSON"):
            ras.ask_ras([os.getpid()], setting)

        listen = f"import socket; s = socket.create_server(('127.0.0.1', {port}), reuse_port=True); print(); input()"
        assert ras.ask_ras([start("-S", "-c", "input()", stdin=subprocess.PIPE).pid], setting) == []
        start("-Su", "-c", listen, stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.readline()
        with pytest.raises(ras.RasError, match="another job listens"):
            ras.ask_ras([os.getpid()], setting)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def at(line, inside=None, *, waiting=None, variables=0):
    inner = (("/env/site-packages/torch/distributed/distributed_c10d.py", 1, inside),) if inside else ()
    return Sample((*inner, ("/job/train.py", line, "main")), variables, bool(inside) if waiting is None else waiting)


def snapshot(places, world_size=4, counts=(), groups=0, host="a"):
    ranks = [
        RankSamples(
            rank, 100 + rank, [(each, 4) for each in own] if isinstance(own, list) else [(own, 8)], False, groups
        )
        for rank, own in places.items()
    ]
    communicators = [[Member("10.0.0.1", 100 + rank, own) for rank, own in each.items()] for each in counts]
    return Snapshot(host, "job", world_size, 1000.0, 4.0, ranks, [], communicators, False, [])


def reduced(*counts, ranks=range(4)):
    return {rank: {"AllReduce": count} for rank, count in zip(ranks, counts, strict=True)}


ITEM, SLEEP, BARRIER, REDUCE = at(9, waiting=True), at(5), at(7, "barrier"), at(8, "all_reduce")
LEAVES = at(12, "destroy_process_group")


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (snapshot({0: ITEM, 1: ITEM, 2: SLEEP, 3: at(9)}), ("stall", [2])),
        (snapshot({0: ITEM, 1: SLEEP, 2: at(6), 3: ITEM}), ("stall", [1, 2])),
        (snapshot({0: ITEM, 1: ITEM, 2: [at(5), at(6)], 3: ITEM}), ("stall", [2])),
        (snapshot(dict.fromkeys(range(4), SLEEP)), ("stall", [])),
        (snapshot(dict.fromkeys(range(2), SLEEP)), ("stall", [])),
        (snapshot(dict.fromkeys(range(2), ITEM)), ("stall", [])),
        (snapshot({0: [ITEM, ITEM._replace(variables=1)], 1: SLEEP}, 2), None),
        (snapshot({0: BARRIER, 1: REDUCE, 2: REDUCE}, 3, groups=1), ("collective_mismatch", [0])),
        (snapshot({0: BARRIER, 1: REDUCE, 2: REDUCE}, 3, groups=2), ("stall", [])),
        (snapshot({0: at(3, "recv"), 1: REDUCE, 2: REDUCE}, 3, groups=1), ("stall", [])),
        (snapshot({0: ITEM, 1: ITEM}, counts=[reduced(7, 7, 7, 5)]), ("stall", [3])),
        (snapshot({0: ITEM, 1: ITEM}, counts=[reduced(7, 7, 5, 5)]), ("stall", [])),
        (replace(snapshot({0: ITEM, 1: ITEM}, counts=[reduced(7, 7, 7, 5)]), nccl_worked=True), None),
        (snapshot(dict.fromkeys(range(4), ITEM), counts=[reduced(7, 5, 7, 6)]), ("stall", [1])),
        (snapshot({0: ITEM, 1: LEAVES, 2: ITEM, 3: ITEM}, counts=[reduced(7, 5, 7, 7)]), ("missing_collective", [1])),
        # Rank 1 is behind only because it waits for a message, which NCCL does not count.
        (snapshot({0: ITEM, 1: ITEM, 2: ITEM, 3: SLEEP}, counts=[reduced(7, 5, ranks=[0, 1])]), ("stall", [3])),
        (
            snapshot({0: ITEM}, counts=[reduced(7, 7, 7, 6) | {3: {"AllReduce": 6, "AllGather": 1}}]),
            ("collective_mismatch", [3]),
        ),
    ],
)
def test_stacks_and_counts_blame_only_a_rank_that_they_single_out(seen, expected):
    assert verdict(seen) == expected


def test_a_slow_rank_is_named_in_a_note():
    reading = reading_of([snapshot({0: [ITEM, ITEM._replace(variables=1)], 1: SLEEP}, 2)])
    assert reading.notes[-1] == "Most of that time rank 0 waited while rank 1 worked, at /job/train.py:5."


def test_the_saved_stacks_of_several_hosts_are_read_together(tmp_path):
    hosts = [snapshot({0: ITEM, 1: ITEM}), snapshot({2: ITEM, 3: SLEEP}, host="b")]
    older = replace(snapshot({2: SLEEP, 3: ITEM}, host="c"), time=0.0)
    paths = [save_snapshot(each, tmp_path / "stacks") for each in (*hosts, older)]
    assert all(is_snapshot(path.read_bytes()) for path in paths)
    finding = finding_of(reading := read_snapshots(paths))
    assert (finding.ranks, finding.hosts, finding.where) == ([3], ["b"], "/job/train.py:5")
    assert str(paths[2]) in reading.notes[-1]


def test_fuzzed_snapshots_are_read_or_refused(tmp_path):
    path = save_snapshot(snapshot({0: ITEM, 1: BARRIER, 3: SLEEP}, counts=[reduced(7, 7, 5, 5)]), tmp_path)
    words, refused = path.read_text().split(" "), 0
    for seed in range(500):
        rng, changed = random.Random(seed), list(words)
        changed[rng.randrange(len(words))] = rng.choice([*words, "-1,", "1e999,", "[],", "null,", "[" * 10**5])
        path.write_text(" ".join(changed))
        try:
            finding_of(read_snapshots([path]))
        except InvalidInput:
            refused += 1
    assert 0 < refused < 500
