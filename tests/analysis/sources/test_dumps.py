"""Flight-recorder dumps are read safely, and never blame a wrong rank."""

import json
import os
import pickle
import random
import struct
from pathlib import Path

import pytest
from made_up_dumps import START_NS, Job, Op, data_parallel, random_job, write

from ddp_lab.analysis.diagnosis.rules import assess
from ddp_lab.analysis.sources import dumps, sandbox
from ddp_lab.analysis.sources.dump_file import parse_dump
from ddp_lab.analysis.sources.dumps import is_dump, read_dumps
from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from harness import FIXTURES, call


def finding_of(reading):
    ranks = [reading.ranks.get(rank) or RankEvidence(rank) for rank in range(reading.world_size)]
    return next(iter(assess(Evidence(ranks, reading.ending))[0]), None)


def verdict(paths):
    [reading] = read_dumps(paths)
    finding = finding_of(reading)
    return finding and (finding.kind, finding.ranks)


@pytest.fixture
def trusting(monkeypatch):
    """Hundreds of sets are read without a process for each."""
    monkeypatch.setattr(dumps, "parse_dumps", lambda paths: {path: parse_dump(path.read_bytes()) for path in paths})


def stalled(rank=2, world_size=4):
    job = data_parallel(world_size)
    job.sleeps = {rank: 6}
    return job


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize("form", [{}, {"ring": 20}, {"only_open": True}])
def test_the_ranks_that_sleep_are_blamed_and_no_others(tmp_path, form):
    for seed in range(100):
        rng = random.Random(seed)
        job = random_job(rng)
        world = range(len(job.programs))
        assert verdict(write(tmp_path / f"{seed}ok", job.dumps(**form))) is None, seed
        # Each sleeps in the third round of its program, once its GPU has caught up.
        for rank in rng.sample(world, rng.choice([1, 1, 2])):
            waits = [at + 1 for at, op in enumerate(job.programs[rank][:-2]) if op is None]
            job.sleeps[rank] = 2 * len(job.programs[rank]) + rng.choice(waits)
        job.programs = [program * 3 for program in job.programs]
        queues, done = job.run()
        culprits = sorted(rank for rank in job.sleeps if done[rank] == len(queues[rank]))
        kind, blamed = verdict(write(tmp_path / str(seed), job.dumps(**form), as_json=seed % 2 == 0))
        # Without their earlier calls, the dumps do not show that the job is past its first step.
        assert (kind, blamed) == ("stall", culprits) or (form and len(job.sleeps) > 1 and not blamed), seed
        lost = tuple(rng.sample(world, rng.choice([1, 2])))
        found = verdict(write(tmp_path / f"{seed}lost", job.dumps(**form), without=lost))
        assert found is None or set(found[1]) <= set(culprits), seed


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize("form", [{}, {"only_open": True}])
def test_a_rank_that_waits_to_create_a_communicator_is_not_blamed(tmp_path, form):
    # Two by two. Rank 1 sleeps, rank 3 waits for it in their first call, and rank 2 for rank 3.
    groups = {"0": [0, 1, 2, 3], "a": [0, 1], "b": [2, 3], "c": [0, 2], "d": [1, 3]}
    steps = [[Op("all_reduce", "ab"[rank // 2])] * 4 + [Op("all_reduce", "cd"[rank % 2]), None] for rank in range(4)]
    programs = [step * 4 for step in steps]
    [first] = read_dumps(write(tmp_path / "first", Job(groups, programs, {1: 4}, is_lazy=True).dumps(**form)))
    assert finding_of(first).ranks == []
    assert "ranks 1, 3" in first.notes[0] and "communicator" in first.notes[0]
    assert verdict(write(tmp_path / "later", Job(groups, programs, {1: 16}, is_lazy=True).dumps(**form)))[1] == [1]


@pytest.mark.usefixtures("trusting")
def test_a_first_checkpoint_may_create_a_communicator_late_in_a_job(tmp_path):
    job = data_parallel(steps=20)
    job.groups["new"], job.is_lazy, job.sleeps = [2, 3], True, {3: 60}
    for rank, program in enumerate(job.programs):
        program += [Op("all_reduce", "new")] * (rank > 1) + [Op("barrier", "0"), None]
    assert verdict(write(tmp_path, job.dumps())) == ("stall", [])


@pytest.mark.usefixtures("trusting")
def test_a_rank_is_not_blamed_for_a_dump_that_may_only_not_have_been_copied(tmp_path):
    assert verdict(write(tmp_path / "culprit", stalled().dumps(), without=(2,))) == ("stall", [])
    assert verdict(write(tmp_path / "victim", stalled().dumps(), without=(0,))) == ("stall", [2])
    assert verdict(write(tmp_path / "both", stalled().dumps(), without=(0, 2))) == ("stall", [])
    assert verdict(write(tmp_path / "pair", stalled(1, 2).dumps(), without=(1,))) == ("stall", [])


@pytest.mark.usefixtures("trusting")
def test_the_first_difference_is_the_cause_though_it_completed_and_the_rings_have_wrapped(tmp_path):
    job = data_parallel(steps=50)
    job.sleeps = {0: 144}
    made = job.dumps()
    made[3]["entries"][-5] |= {"input_sizes": [[7]], "frames": [{"name": "f", "filename": "/job/train.py", "line": 77}]}
    for rank, dump in enumerate(made):
        del dump["entries"][: 60 + rank]
    finding = finding_of(*read_dumps(write(tmp_path, made)))
    assert (finding.kind, finding.ranks, finding.where) == ("collective_mismatch", [3], "/job/train.py:77")


@pytest.mark.usefixtures("trusting")
def test_a_gpu_that_stopped_reporting_is_blamed_though_its_host_queued_on(tmp_path):
    made = stalled(rank=1).dumps()
    made[1] = stalled(rank=0).dumps()[1]
    for entry in made[1]["entries"][1:]:
        entry |= {"state": "scheduled", "retired": False}
    assert verdict(write(tmp_path / "failed", made)) == ("stall", [1])
    made[1]["entries"] = stalled(rank=0).dumps()[1]["entries"]
    assert verdict(write(tmp_path / "network", made)) == ("transport_stall", [])
    for rank in (0, 1, 2):  # under TORCH_NCCL_ENABLE_TIMING
        made[rank]["entries"][-2]["state"] = "started"
    assert verdict(write(tmp_path / "stuck", made)) == ("stall", [3])


@pytest.mark.usefixtures("trusting")
def test_a_circle_of_waits_blames_nobody(tmp_path):
    sends = [[Op("send", "0", 1 - rank), None, Op("recv", "0", 1 - rank)] for rank in (0, 1)]
    assert verdict(write(tmp_path, Job({"0": [0, 1]}, sends).dumps())) == ("collective_mismatch", [])


@pytest.mark.usefixtures("trusting")
def test_dumps_of_a_job_at_work_show_no_hang(tmp_path):
    made = []
    for rank in range(4):  # each was asked at another time
        job = data_parallel(steps=20)
        job.sleeps = {(rank + 1) % 4: 6 + 9 * rank}
        made.append(job.dumps()[rank])
    assert verdict(write(tmp_path / "apart", made)) is None
    paths = write(tmp_path / "at_once", stalled().dumps())
    for path in paths:
        os.utime(path, ns=(START_NS + 10**8,) * 2)
    assert verdict(paths) is None


@pytest.mark.usefixtures("trusting")
def test_groups_that_share_a_name_and_a_name_that_is_used_again_are_kept_apart(tmp_path):
    programs = [[Op("all_reduce", "ab"[rank // 2], size=1 + rank // 2), None] for rank in range(4)]
    made = Job({"0": [0, 1, 2, 3], "a": [0, 1], "b": [2, 3]}, programs).dumps()
    for dump in made[2:]:
        dump["pg_config"]["a"] = dump["pg_config"].pop("b")
        dump["entries"][0]["process_group"] = ("a", "")
    assert verdict(write(tmp_path / "split", made)) is None
    made = stalled().dumps()
    for dump in made:
        dump["entries"][:0] = [dump["entries"][0] | {"pg_id": 9, "input_sizes": [[5]], "collective_seq_id": 2}]
    assert verdict(write(tmp_path / "again", made)) == ("stall", [2])


@pytest.mark.usefixtures("trusting")
def test_dumps_of_other_jobs_are_told_apart(tmp_path):
    def verdicts(*folders):
        readings = read_dumps([path for folder in folders for path in (tmp_path / folder).iterdir()])
        return [(sorted(reading.ranks), (found := finding_of(reading)) and found.ranks) for reading in readings]

    newer = stalled(rank=1)
    newer.start_ns += 60 * 10**9
    write(tmp_path / "left", stalled(rank=3, world_size=6).dumps())
    write(tmp_path / "left", stalled(rank=2).dumps())
    write(tmp_path / "left", newer.dumps(), without=(2,))
    assert verdicts("left")[-1] == ([0, 1, 3], [1])
    assert sorted(ranks for ranks, _ in verdicts("left")[:-1]) == [[2], [4, 5]]
    write(tmp_path / "one", stalled(rank=0).dumps())
    write(tmp_path / "two", stalled(rank=3).dumps())
    assert verdicts("one", "two") == [([0, 1, 2, 3], [0]), ([0, 1, 2, 3], [3])]
    write(tmp_path / "node0", stalled().dumps(), without=(2, 3))
    write(tmp_path / "node1", stalled().dumps(), without=(0, 1))
    assert verdicts("node0", "node1") == [([0, 1, 2, 3], [2])]


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize("name", ["rank{}_of_job7.pkl", "job7_{}.json", "rank_{}/trace.pickle"])
def test_the_rank_comes_from_the_path(tmp_path, name):
    paths = [tmp_path / name.format(rank) for rank in range(4)]
    for written, path in zip(write(tmp_path, stalled().dumps()), paths, strict=True):
        path.parent.mkdir(exist_ok=True)
        written.rename(path)
    assert verdict(paths) == ("stall", [2])
    with pytest.raises(InvalidInput, match="of rank 9, which is not in the groups"):
        read_dumps([paths[0].rename(tmp_path / "trace_9")])


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("nccl_2.11/tour", None),  # healthy, with every operator, uneven sizes and batches
        ("nccl_2.11/tour_active", None),  # the same, dumped with onlyActive
        ("nccl_2.11/size", ("collective_mismatch", [1])),
        ("nccl_2.11/oom", ("stall", [])),  # rank 1 died and wrote no dump, which only its log can tell
        ("nccl_2.11/pipe", ("stall", [2])),
        ("nccl_2.11/ring", ("stall", [2])),  # batch_isend_irecv, in a ring of 7 entries
        ("nccl_2.11/order", ("collective_mismatch", [])),  # two of four ranks swap two groups
        ("gloo_2.11/sleep", ("stall", [2])),
        ("gloo_2.16/tour", None),
        ("gloo_2.16/sleep", ("stall", [2])),
        ("gloo_2.16/groups", ("stall", [2])),
        ("gloo_2.16/pipe", ("stall", [2])),
        ("gloo_2.16/size", ("collective_mismatch", [1])),  # gloo aborted rank 0
    ],
)
def test_real_dumps_name_the_rank_with_the_fault(job, expected):
    code, output = call("diagnose", FIXTURES / "dumps" / job, "--format", "json")
    findings = [(finding["kind"], finding["ranks"]) for finding in json.loads(output)["findings"]]
    assert (code, findings) == ((1, [expected]) if expected else (0, []))


def test_a_dump_is_known_by_its_content(tmp_path):
    for path in (*write(tmp_path / "a", stalled().dumps()), *write(tmp_path / "b", stalled().dumps(), as_json=True)):
        assert is_dump(path.read_bytes()[:4096])
    assert not any(map(is_dump, [b"", pickle.dumps({"weights": [1]}), b'{"loss": 1}', b"[rank0]: pg_config"]))


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_hostile_files_run_nothing_and_are_refused_while_the_rest_is_read(tmp_path, monkeypatch):
    doubling = b"\x80\x02})" + b"q\x000h\x00h\x00\x86" * 60 + b"Ns."  # a key whose hash takes 2**60 steps
    hostile = [
        (pickle.dumps({"pg_config": _Touches(tmp_path / "ran")}), "would load the Python object"),
        (b"\x80\x02}r" + struct.pack("<I", 2**31) + b".", "time or memory|neither entries"),  # a memo of 32 GiB
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**36), "time or memory|cut short"),
        (b"\x80\x04(" + b"\x8f" * 2**20, "time or memory"),  # 200 bytes for each
        (doubling, "time or memory"),
        (b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.", "time or memory"),  # it overflows the C stack
        (b'{"entries":' + b"[" * 10**6, "time or memory"),
        (pickle.dumps({"pg_config": {"0": {"ranks": "[0, 999999999]"}}}), "more than 131072 ranks"),
        (pickle.dumps(stalled().dumps()[0])[:-50], "cut short"),
        (b"", "larger than 64 MiB"),
    ]
    paths = [tmp_path / f"other{'x' * number}_0" for number in range(len(hostile))]
    for path, (data, _) in zip(paths, hostile, strict=True):
        path.write_bytes(data)
    os.truncate(paths[-1], sandbox.MOST_BYTES + 1)
    monkeypatch.setattr(dumps, "_MOST_REFUSALS", len(paths))
    [reading] = read_dumps(paths + write(tmp_path, stalled().dumps()))
    for path, (_, reason), note in zip(paths, hostile, reading.notes, strict=True):
        assert str(path) in note and any(part in note for part in reason.split("|"))
    assert finding_of(reading).ranks == [2]
    assert not (tmp_path / "ran").exists()


def _mutated(value, rng):
    if rng.random() < 0.004:
        return rng.choice(
            [None, -1, 0, 2**70, 1e308, float("nan"), "", "0", "\x1b/", "nccl:send 9->9", [], [[-1]], {}, True]
        )
    if isinstance(value, dict):
        return {key: _mutated(item, rng) for key, item in value.items() if rng.random() > 0.001}
    return [_mutated(item, rng) for item in value] if isinstance(value, list | tuple) else value


def test_fuzzed_dumps_are_read_or_refused(tmp_path, monkeypatch):
    sets = []
    for seed in range(300):
        rng = random.Random(seed)
        job = random_job(rng)
        job.sleeps = {0: rng.randrange(len(job.programs[0]))}
        made = [_mutated(dump, rng) for dump in job.dumps(ring=rng.choice([4, 30]))]
        sets.append(write(tmp_path / str(seed), made, as_json=seed % 2 == 0))
        data = bytearray((victim := rng.choice(sets[-1])).read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        victim.write_bytes(data)
    parsed = sandbox.parse_dumps([path for paths in sets for path in paths])
    assert 0.1 < sum(isinstance(each, str) for each in parsed.values()) / len(parsed) < 0.9
    monkeypatch.setattr(dumps, "parse_dumps", lambda paths: {path: parsed[path] for path in paths})
    for paths in sets:
        try:
            readings = read_dumps(paths)
        except InvalidInput:
            continue
        for reading in readings:
            finding_of(reading)
