"""Probes written by hand, whose step times can be worked out on paper."""

import dataclasses
import json
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.analysis.tuning.choice import choose, judge
from ddp_lab.analysis.tuning.measurements import read_measurements
from ddp_lab.analysis.tuning.prediction import Prediction, Predictor
from ddp_lab.analysis.tuning.timeline import Bucket, added_ms
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.probes import Backward, Cost, Gradient, Model, Probe, write_probe
from harness import call
from made_up_runs import write_repeats

MIB = 2**20


def write(path, *, latency=0.0, drag=0.0, cores=1.0, passes=1, late_ms=0.0, tail_ms=None, model=(), **facts):
    """A step of 100 ms and its reduction. Four gradients of 1 MiB come 10 ms apart, and a MiB takes 8 ms to reduce."""
    path.mkdir(exist_ok=True)
    folder, tail_ms = RunFolder(path), tail_ms or latency + 32
    folder.write_job({"world_size": 2, "probe_buckets": True, "bucket_cap_mb": None})
    costs = [(size, latency + 8 * size / MIB) for size in (1, MIB // 2, 2 * MIB)]
    wrapper = Model([Gradient(MIB, "float32", "cpu", False)] * 4, [], True, [[3, 2, 1, 0]], False, False)
    for rank in range(2):
        ready = [[-tail_ms - 10.0 * index + late_ms * (rank == 1 and index > 0) for index in range(4)]]
        probe = Probe(
            *([0, 1], "gloo", False, False, None, True, 1.0),
            models=[dataclasses.replace(wrapper, **dict(model))],
            backwards=[Backward(0, ready, ready, cores)] * passes,
            costs=[Cost("float32", size, 0.0, ms, ms, drag * ms, size / MIB) for size, ms in costs],
        )
        write_probe(folder.rank(rank), dataclasses.replace(probe, **facts))
        folder.rank(rank).add_step({"step": 0, "warmup": False, "step_time_ms": 100 + passes * tail_ms})
    return folder


def predictor(path, **facts):
    return Predictor(read_measurements(write(path, **facts)))


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, {1: 108, 2: 116, 4: 132, None: 124}),  # only the last bucket is exposed
        ({"latency": 6}, {1: 126, 2: 124, 4: 138}),  # small buckets queue up
        ({"drag": 1}, {1: 132, 2: 132, 4: 132}),  # nothing is hidden where the two need the same core
        ({"drag": 1.5, "tail_ms": 48}, {1: 148, 2: 148}),
        ({"drag": 0.5}, {1: 120, 2: 124}),
        ({"drag": 1, "cores": 0.0}, {1: 108, 2: 116}),  # unless the backward pass only sleeps
        ({"passes": 3}, {1: 124, 4: 196}),  # without no_sync
        ({"late_ms": 9}, {1: 115, 2: 121}),  # a bucket waits for its last rank
        ({"tail_ms": 36, "model": {"copies_back": True}}, {1: 109, 2: 118, 4: 136}),
        ({"model": {"rebuilds": False, "rebuilt": None}}, {3: 124, None: 122}),  # find_unused_parameters
        ({"model": {"own_caps_mb": [2]}}, {None: 116}),  # a script's own choice
        ({"tail_ms": 40}, {1: 116, 4: 140}),  # what the reduction does not explain stays
        ({"tail_ms": 24}, {0.5: 106.667, 4: 124}),  # the probe's own reduction corrects the largest trial
        ({"tail_ms": 16, "hook_timed": False}, {1: 104, 2: 108, 4: 116}),
    ],
)
def test_step_times(tmp_path, facts, expected):
    predict = predictor(tmp_path, **facts).predict
    assert {size: predict(size).step_time_ms for size in expected} == pytest.approx(expected, abs=0.01)


def test_each_layout_is_predicted_once_and_the_default_first(tmp_path):
    assert predictor(tmp_path).sizes() == [None, 25, 1, 2]


def test_a_projection_follows_the_bytes_and_hops_of_a_ring(tmp_path):
    measured = predictor(tmp_path / "plain")
    assert measured.network.link_gbit_s == pytest.approx(1.0486, abs=1e-3)
    assert measured.project(2, 10.486).best.step_time_ms == pytest.approx(100.8, abs=0.01)
    assert measured.project(4, None).default.step_time_ms == pytest.approx(100 + 24 * 1.5, abs=0.01)
    far = predictor(tmp_path / "far", latency=1)
    assert (far.project(2, None).best.bucket_cap_mb, far.project(64, None).best.bucket_cap_mb) == (1, 25)
    halved = predictor(tmp_path / "halved", hook="fp16_compress_hook")
    assert halved.project(2, 10.486).best.step_time_ms == pytest.approx(100.4, abs=0.01)


def test_on_a_gpu_issuing_counts_only_once_the_host_is_behind():
    cost = Cost("float32", 1, issue_ms=2, alone_ms=1, queued_ms=1, drag_ms=0, copy_ms=0)
    lags = {lead: [Bucket(ms, ms - lead, cost, False) for ms in (-20, -10, 0)] for lead in (0, 50)}
    assert {lead: added_ms(buckets, 1, on_gpu=True) for lead, buckets in lags.items()} == {0: 5, 50: 1}


@given(st.lists(st.tuples(st.floats(-50, 0), st.floats(0.01, 20), st.floats(0, 1)), min_size=1), st.floats(0, 1))
def test_overlap_hides_no_more_than_the_backward_pass_and_costs_no_more_than_waiting(draws, busy):
    buckets = [Bucket(ready, ready, Cost("", 1, 0, ms, ms, ms * drag, 0), False) for ready, ms, drag in draws]
    total_ms = sum(ms for _, ms, _ in draws)
    assert max(0, total_ms + draws[0][0]) - 1e-6 <= added_ms(buckets, busy, on_gpu=False) <= total_ms + 1e-6


def run_of(median_ms, mean_ms=None):
    return median_ms and {"step_time_ms_median": median_ms, "step_time_ms_mean": mean_ms or median_ms}


def test_a_size_whose_pauses_outweigh_its_faster_steps_is_not_chosen():
    times = {None: (100, 100), 1.0: (80, 150), 4.0: (95, 90)}
    runs = {
        size: [run_of(median, mean + noise) for noise in (-1, 0, 0, 0, 1)] for size, (median, mean) in times.items()
    }
    size = choose(judge([Prediction(size, [], ms, 0) for size, (ms, _) in times.items()], runs)).size
    assert (size.prediction.bucket_cap_mb, size.measured_ms, round(size.change.percent)) == (4, 95, -10)


def chosen(predicted, times):
    runs = {size: list(map(run_of, own)) for size, own in times.items()}
    choice = choose(judge([Prediction(size, [], ms, 0) for size, ms in predicted.items()], runs))
    return choice.verdict, choice.size.prediction.bucket_cap_mb


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({1: [80, 81, 82], 2: [90, 91, 92]}, ("faster", 1)),
        ({1: [80, 81, None], 2: [90, 91, 92]}, ("faster", 2)),  # a size that failed once is out
        ({1: [101, 101.5, 102], 2: [120, 121, 122]}, ("as_good", None)),
        ({1: [70, 90, 110]}, ("inconclusive", 1)),
        ({2: [70, 90, 110]}, ("inconclusive", None)),  # the prediction speaks against it
        ({1: [72, 92, 112], 2: [70, 90, 110]}, ("inconclusive", 1)),
        ({1: [80]}, ("inconclusive", 1)),
        ({}, ("unconfirmed", 1)),
    ],
)
def test_the_choice(times, expected):
    assert chosen({None: 100, 1: 90, 2: 105}, {None: [100, 101, 102], **times}) == expected


def test_noise_is_rarely_called_faster_and_a_real_gain_nearly_always():
    noise, predicted = random.Random(0), {None: 100, 1: 90, 2: 91, 4: 92}

    def share_faster(means):
        draws = ({size: [noise.gauss(ms, 4) for _ in range(5)] for size, ms in means.items()} for _ in range(300))
        return sum(chosen(predicted, times)[0] == "faster" for times in draws) / 300

    assert share_faster(dict.fromkeys(predicted, 100)) <= 0.05
    assert share_faster(dict.fromkeys(predicted, 100) | {2: 85}) >= 0.9


@pytest.mark.parametrize(("measured_ms", "is_far_off"), [(130, False), (248, True), (62, True)])
def test_a_prediction_that_the_runs_belie_is_said_to_be_so(tmp_path, measured_ms, is_far_off):
    write(tmp_path / "probe")
    write_repeats(tmp_path / "confirm", [measured_ms], job={"bucket_cap_mb": None})
    code, output = call("tune", tmp_path)
    assert code == 0 and ("The prediction for the default is off by" in output) == is_far_off


def test_a_folder_is_read_without_torch_or_hydra(tmp_path):
    write(tmp_path, compiled=True, hook="mine", hook_timed=False, model={"rebuilt": [[3, 2], [1, 0]]})
    code = "import sys; from ddp_lab.cli.main import main; main(); assert not {'torch', 'hydra'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "tune", tmp_path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    for words in ("Not confirmed: bucket_cap_mb=1 ", "Projection, not measured", "torch.compile", "hook mine", "rule"):
        assert words in done.stdout
    assert "Gbit/s" not in done.stdout


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda probe: probe.pop("costs"), "probe_rank0.json is missing or damaged"),
        (lambda probe: probe["costs"][0].update(alone_ms="1"), "damaged"),
        (lambda probe: probe["backwards"][0]["ready_ms"][0].pop(), "damaged"),
        (lambda probe: probe["models"][0].update(rebuilt=[[0, 9]]), "damaged"),
        (lambda probe: probe.update(models=[]), "damaged"),
        (lambda probe: probe.update(group=[0, 1, 2]), "probe_rank2.json is missing"),
        (lambda probe: probe.update(group=[0]), "Raise world_size"),
        (lambda probe: probe["models"][0].update(rebuilt=None), "Raise warmup_steps"),
        (lambda probe: probe["backwards"][0].update(step=5), "no measured step that all ranks finished"),
    ],
)
def test_a_probe_that_cannot_be_used(tmp_path, change, expected):
    path = write(tmp_path).rank(0).path("probe", "json")
    probe = json.loads(path.read_text())
    change(probe)
    path.write_text(json.dumps(probe))
    code, output = call("tune", tmp_path)
    assert code == 2 and expected in output


@pytest.mark.parametrize(("time", "words"), [(80, "Use bucket_cap_mb=1: 20.0% faster"), (120, "default is as good")])
def test_paired_rounds_decide_although_the_machine_drifts(tmp_path, time, words):
    write(tmp_path / "probe")
    for size, own in ((None, 100), (1, time)):
        times = [own * 1.2**number for number in range(6)]
        write_repeats(tmp_path / "confirm", times, job={"bucket_cap_mb": size, "origin": {"paired": True}})
    assert words in call("tune", tmp_path)[1]
