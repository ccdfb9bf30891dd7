import json
import os
import shutil
import socket

import pytest

from harness import FIXTURES, SPECIMENS, TINY_REDUCER, WARM, Outcome, call, start

SHORT = ("steps=2", "warmup_steps=3")


def test_the_best_few_and_the_default_take_turns_and_have_the_predicted_buckets(lab):
    outcome = lab("tune", *TINY_REDUCER, *SHORT, "bucket_cap_mb=0.15", "--best", 2, "--repeats", 2).passed()
    tuning, runs = outcome.json("tuning.json"), Outcome(0, "", outcome.path / "confirm").jobs
    default, *others = tuning["sizes"]
    best = [size["bucket_cap_mb"] for size in sorted(others, key=lambda size: size["predicted_ms"])[:2]]
    assert [run.json("job.json")["bucket_cap_mb"] for run in runs] == [0.15, *best, *best[::-1], 0.15]
    assert (default["bucket_cap_mb"], default["runs"], len(others)) == (0.15, 2, 3)
    for run in runs:
        size = next(size for size in tuning["sizes"] if size["bucket_cap_mb"] == run.json("job.json")["bucket_cap_mb"])
        rows = [row for row in run.table("buckets_rank0.csv") if row["iteration"] == "0"]
        assert [int(row["bucket_bytes"]) for row in rows] == size["bucket_bytes"]
        assert (size["ci_percent"] is None) == size["default"]
    assert "predicted ms" in outcome.output and "measured ms" in outcome.output and "0.15 (default)" in outcome.output
    code, again = call("tune", outcome.path)
    assert code == 0 and again in outcome.output  # the same words, from the folder alone
    assert call("compare", outcome.path / "confirm")[0] == 0
    assert "already holds results" in call("tune", f"hydra.run.dir={outcome.path}")[1]
    for run, metrics in zip(runs, ([1], {"step_time_ms_median": "41", "\x1b[2J": "x"}), strict=False):
        (run.path / "result.json").write_text(json.dumps(run.result | {"metrics": metrics}))
    code, torn = call("tune", outcome.path)
    assert code == 0 and "damaged result.json" in torn and "no finite number" in torn and "\x1b" not in torn


@pytest.mark.parametrize(
    ("keys", "passes", "hooked"),
    [
        ("grad_accum=3 comm_hook=powersgd static_graph=true workload.add_unused=true", 1, True),
        ("grad_accum=3 no_sync=false find_unused_parameters=true workload.add_unused=true world_size=3", 3, False),
    ],
)
def test_the_probe_sees_each_reduction_of_a_step(lab, keys, passes, hooked):
    outcome = lab("tune", *TINY_REDUCER, *SHORT, "log_buckets=false", *keys.split(), "--repeats", 0).passed()
    probe, tuning = outcome.json("probe/probe_rank1.json"), outcome.json("tuning.json")
    assert [backward["step"] for backward in probe["backwards"]] == [3] * passes + [4] * passes
    unused, *ready = probe["backwards"][0]["ready_ms"][0]
    assert unused is None and 0 > ready[0] > ready[1] > ready[2] > ready[3]
    assert (probe["hook"] is not None, probe["hook_timed"], probe["costs"][-1]["bytes"]) == (hooked, True, 5 * 2**16)
    assert tuning["verdict"] == "unconfirmed" and len(tuning["notes"]) == hooked


def test_a_script_is_probed_where_it_is_stopped_however_short_it_is(lab):
    outcome = lab("tune", *WARM, "--best", 1, "--repeats", 1, "--", FIXTURES / "scripts" / "two_wrappers.py").passed()
    assert "The script has only 6 updates" in outcome.output
    assert (outcome.path / "probe" / "said_rank1.txt").read_text() == "started\n"
    probe, tuning = outcome.json("probe/probe_rank0.json"), outcome.json("tuning.json")
    assert [backward["step"] for backward in probe["backwards"]] == [3, 4, 5]
    assert tuning["sizes"][0]["bucket_bytes"] == [2**19, 2**19, 2**10]  # the script's own choice is the default
    assert [len(run.steps()) for run in Outcome(0, "", outcome.path / "confirm").jobs] == [6, 6]
    assert "One run says nothing of the noise" in outcome.output
    assert any("The comm hook counting cannot be called outside DDP" in note for note in tuning["notes"])


def test_a_script_without_ddp_has_nothing_to_tune(lab):
    outcome = lab("tune", *WARM, *SHORT, "--", FIXTURES / "scripts" / "frameworks.py", "local_sgd")
    assert outcome.code == 2 and "no DistributedDataParallel wrapper reduced" in outcome.output


def test_a_size_that_fails_is_dropped_and_the_others_go_on(lab, tmp_path):
    source = (FIXTURES / "scripts" / "two_wrappers.py").read_text()
    shutil.copy(FIXTURES / "scripts" / "testimony.py", tmp_path)
    (tmp_path / "fragile.py").write_text(source.replace("try:", "assert body.bucket_bytes_cap == 2**19\ntry:"))
    outcome = lab("tune", *WARM, *SHORT, "--best", 1, "--repeats", 2, "--", tmp_path / "fragile.py")
    statuses = [run.result["status"] for run in Outcome(0, "", outcome.path / "confirm").jobs]
    assert (outcome.code, statuses) == (1, ["passed", "failed", "passed"]) and "AssertionError" in outcome.output
    assert [size["failed"] for size in outcome.json("tuning.json")["sizes"]].count(True) == 1


def test_ranks_that_were_started_once_only_predict(tmp_path):
    keys = ("tune", *TINY_REDUCER, *SHORT, "device=cpu", f"hydra.run.dir={tmp_path}/a b")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    processes = [start(*keys, env=os.environ | group | {"RANK": rank}) for rank in "01"]
    first, second = (Outcome(0, "", tmp_path / "a b").ended(process).passed() for process in processes)
    assert "no size can be run to confirm" in first.output and "predicted ms" not in second.output
    assert (first.json("tuning.json")["verdict"], first.json("probe/result.json")["launcher"]) == (
        "unconfirmed",
        "external",
    )


def test_kubeflow_gets_the_probe_to_submit(lab):
    outcome = lab("tune", "launcher=kubeflow", "kubeflow.volume_claim=runs").passed()
    assert "That job is the probe" in outcome.output
    assert '"probe_buckets": true' in " ".join((outcome.path / "probe" / "trainjob.yaml").read_text().split())


def test_a_probe_that_fails_is_diagnosed_and_nothing_else_runs(lab):
    outcome = lab("tune", *SPECIMENS, "workload=specimen", "workload.flaw=exception")
    assert outcome.code == 1 and "the specimen broke" in outcome.output
    assert not (outcome.path / "confirm").exists()
    assert "holds no measurements" in call("tune", outcome.path)[1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("workload=ulysses", "does not use the lab's training loop"),
        ("world_size=1", "reduces nothing"),
        ("bucket_cap_mb=1,2 -m", "Remove -m"),
        ("bucket_cap_mb=1,2", "Give tune one"),
        ("experiment=bucket_study", "is a sweep"),
        ("repeat=1", "--repeats"),
        ("fault=slow", "would spoil"),
        ("train.py", "A script goes after --"),
        ("--", "tune needs a script or a command after --"),
        (str(FIXTURES), "holds no probe"),
        (str(FIXTURES / "format_1" / "drill"), "is no probe"),
    ],
)
def test_refusals(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, output = call("tune", *arguments.split())
    assert code == 2 and expected in output
    assert not list(tmp_path.iterdir())


def test_by_default_the_sizes_run_in_paired_rounds_within_the_budget(lab):
    outcome = lab("tune", *TINY_REDUCER, *SHORT, "repeat_max_rounds=2", "--best", 1).passed()
    jobs = [run.json("job.json") for run in Outcome(0, "", outcome.path / "confirm").jobs]
    assert [(job["repeat"], job["origin"]["paired"]) for job in jobs] == [(0, True), (0, True), (1, True), (1, True)]
    assert "Still open: bucket_cap_mb=" in outcome.output and "The budget is spent" in outcome.output
