"""The timeline for Perfetto, the event files for TensorBoard, and the frames for pandas."""

import itertools
import json
import random
import shutil
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

import ddp_lab
from ddp_lab.analysis.report.clocks import clock_offsets
from ddp_lab.analysis.report.timeline import timeline
from ddp_lab.core.runs import events
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from ddp_lab.core.runs.logged import add_logged
from harness import FIXTURES, call
from made_up_runs import write_run, write_steps


def add(rank, *records):
    for record in records:
        rank.journal.records.setdefault(type(record), []).append(record)


def cluster(skews, groups, rounds=20):
    """One rank on each host. All are done with a collective 1 to 3 ms after the last has entered it."""
    dice, now = random.Random(0), 1e9
    ranks = [RankEvidence(rank) for rank in range(len(skews))]
    for rank, skew in zip(ranks, skews, strict=True):
        add(rank, events.Process(now + skew, f"host{rank.rank}", 1, True))
    for seq, (name, members) in itertools.product(range(1, rounds + 1), groups.items()):
        arrivals = {member: now + dice.uniform(0, 0.002) + 0.05 * (member == 1) for member in members}
        now = max(arrivals.values())
        for member, arrival in arrivals.items():
            issue = events.Issue(arrival + skews[member], name, seq, "all_reduce", "8", "float32", "sum", "", seq, None)
            add(ranks[member], issue, events.Done(now + dice.uniform(0.001, 0.003) + skews[member], name, seq, None))
        now += 0.01
    return Evidence(ranks)


def slices(trace):
    return [event for event in trace["traceEvents"] if event["ph"] != "M"]


def assert_no_row_overlaps(trace):
    rows = defaultdict(list)
    for event in slices(trace):
        rows[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event.get("dur", 0)))
    assert all(0 <= a[0] <= a[1] <= b[0] for row in rows.values() for a, b in itertools.pairwise(row))


@given(st.lists(st.floats(-4000, 4000), min_size=4, max_size=4))
def test_clocks_are_aligned_within_the_stated_error_also_through_another_host(skews):
    evidence = cluster(skews, {"a": [0, 1], "b": [1, 2]})
    offsets = clock_offsets(evidence)
    for rank in range(3):
        ahead_s, error_s = offsets[f"host{rank}"]
        assert abs(ahead_s - (skews[rank] - skews[0])) <= error_s + 1e-6 and error_s < 0.12
    assert "host3" not in offsets


def test_the_timeline_shows_no_rank_leaving_a_collective_before_another_entered_it():
    trace = timeline(cluster([0, 3600, -7.5], {"0": [0, 1, 2]}), [])
    for seq in range(1, 21):
        calls = [event for event in slices(trace) if event["args"]["seq"] == seq]
        assert len(calls) == 3 and max(call["ts"] for call in calls) < min(call["ts"] + call["dur"] for call in calls)
    assert_no_row_overlaps(trace)


def test_a_hang_shows_who_waits_in_what_and_where_the_other_stands(lab):
    run = lab("workload=mlp", "fault=stall", "fault.rank=1", "fault.step=3", "hang_timeout_s=1").passed()
    assert call("report", run.path, "--format", "perfetto")[0] == 0
    trace = run.json("timeline.json")
    assert_no_row_overlaps(trace)
    waiter, sleeper = ({event["name"]: event for event in slices(trace) if event["pid"] == pid} for pid in (1, 2))
    assert {"step 0", "step 2", "step 3 (unfinished)"} <= waiter.keys() & sleeper.keys()
    stuck = [event for name, event in waiter.items() if name.startswith("all_reduce") and "unfinished" in name]
    assert stuck and all(event["dur"] > 9e5 and event["args"]["step"] == 3 for event in stuck)
    assert "stall" in sleeper.keys() - waiter.keys()
    assert any(
        name.startswith("no progress") and "process.py" in event["args"]["stack"] for name, event in sleeper.items()
    )


def test_timelines_of_released_runs_replace_only_timelines(tmp_path):
    runs = shutil.copytree(FIXTURES / "format_1", tmp_path / "runs")
    for _ in range(2):
        code, output = call("report", runs, "--format", "perfetto")
        assert code == 0 and output.count("Timeline: ") == 2
    trace = json.loads((runs / "watch" / "timeline.json").read_text())
    assert {event["pid"] for event in slices(trace)} == {1, 2, 3}
    assert_no_row_overlaps(trace)

    before = (runs / "watch" / "result.json").read_bytes()
    code, output = call("report", runs / "watch", "--format", "perfetto", "-o", runs / "watch" / "result.json")
    assert code == 2 and "is no timeline" in output and (runs / "watch" / "result.json").read_bytes() == before
    assert "A timeline shows one run" in call("report", runs, "--format", "perfetto", "-o", tmp_path / "t.json")[1]
    assert "No run has a journal" in call("report", write_run(tmp_path / "bare"), "--format", "perfetto")[1]


@pytest.fixture
def sweep(tmp_path):
    """Rank 0's loss is the same in both settings, and only rank 1's tells them apart."""
    for number, (rate, mode) in enumerate([("1e-3", "1.1"), ("0.5", "1.10")] * 2):
        workload = {"_name_": "script", "args": ["--lr", "{lr}"]}
        job = {"workload": workload, "args": {"lr": rate, "mode": mode}, "repeat": number // 2}
        job["origin"] = {"overrides": [f"++args.lr={rate}", f"++args.mode={mode}"]}
        path = write_run(tmp_path / "sweep" / str(number), job=job)
        lines = [
            [
                {"step": step, "warmup": False, "step_time_ms": 10.0 + rank, "samples": 4, "loss": 1 + rank * step * x}
                for step in range(3)
            ]
            for rank, x in enumerate([float(rate)] * 2)
        ]
        for files in write_steps(path, lines):
            add_logged(files, 2, "eval/loss", files.rank)
            add_logged(files, 1, "loss", 9)
    return tmp_path / "sweep"


def test_event_files_have_the_metrics_and_the_swept_keys(sweep):
    for _ in range(2):
        assert call("report", sweep, "--format", "tensorboard")[0] == 0
    read = EventAccumulator(str(sweep / "tensorboard" / "1")).Reload()

    def points(tag):
        return [(event.step, float(make_ndarray(event.tensor_proto))) for event in read.Tensors(tag)]

    assert points("loss") == [(0, 1), (1, 1.25), (2, 1.5)] and points("logged/loss") == [(1, 9)]
    assert (points("step_time_ms")[0], points("samples")[0], points("eval/loss")) == ((0, 11), (0, 8), [(2, 0.5)])
    assert points("result/step_time_ms_mean") == [(2, 100)]
    content = read.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    keys = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (len(keys), keys["args.lr"].number_value, keys["args.mode"].string_value) == (2, 0.5, "1.10")


def test_a_scripts_loss_is_the_mean_of_its_ranks(sweep):
    groups = json.loads(call("compare", sweep, "--format", "json")[1])["groups"]
    assert [group["loss"]["parts_at_step"] for group in groups if group["loss"]] == [1]


def test_every_column_of_the_frames_can_be_grouped_by(sweep):
    runs, steps = ddp_lab.load_runs([sweep, FIXTURES / "format_1"])
    for frame in (runs, steps):
        assert all(frame.groupby(name, dropna=False).size().sum() == len(frame) for name in frame.columns)
    assert runs["args.lr"].dropna().tolist() == [0.001, 0.5] * 2 and runs["args.mode"][1] == "1.10"
    watched = runs[runs.run.str.endswith("watch")].iloc[0]
    finding = json.loads((FIXTURES / "format_1" / "watch" / "result.json").read_text())["findings"][0]
    assert (watched.finding, watched.finding_ranks) == (finding["kind"], json.dumps(finding["ranks"]))
    assert watched.torch_version.startswith("2.") and runs.finding[:4].isna().all()
