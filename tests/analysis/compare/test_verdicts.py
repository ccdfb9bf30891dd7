"""`compare` on folders whose figures are chosen."""

import contextlib
import csv
import io
import json
import shutil

import pytest
from markdown_it import MarkdownIt

from ddp_lab.cli.main import main
from harness import call
from made_up_runs import NO_STEPS, around, write_repeats, write_run

CRASH = {"status": "failed", "findings": [{"kind": "crash", "severity": "error", "message": "Rank 1 died."}]}


def stdout(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        main(["compare", *map(str, arguments)])
    return output.getvalue()


def judged(*arguments):
    return json.loads(stdout(*arguments, "--format", "json"))


def verdicts(*arguments):
    return {group["label"]: group["verdict"] for group in judged(*arguments)["groups"]}


@pytest.fixture
def before(tmp_path):
    return write_repeats(tmp_path / "before", around(100))


@pytest.fixture
def after(tmp_path):
    return tmp_path / "after"


def test_each_group_is_judged_against_the_first(after):
    for cap, times in {1: around(100), 2: around(120), 3: around(80), 4: around(101), 5: around(103, 0.2)}.items():
        write_repeats(after, times, job={"bucket_cap_mb": cap})
    groups = judged(after)["groups"]
    assert [group["verdict"] for group in groups] == ["baseline", "worse", "better", "same", "inconclusive"]
    slower = groups[1]
    assert (slower["label"], slower["runs"], slower["config"]) == ("bucket_cap_mb=2", 5, {"bucket_cap_mb": 2})
    assert (slower["value"], slower["change_percent"]) == (pytest.approx(60, rel=1e-3), pytest.approx(20))
    assert 15 < slower["ci_percent"][0] < 20 < slower["ci_percent"][1] < 25
    assert slower["variation_percent"] == pytest.approx(0.79, abs=0.01)
    by_rate = judged(after, "--metric", "samples_per_s", "--metric", "step_time_ms_median")
    assert by_rate["groups"][1]["change_percent"] < 0 and by_rate["groups"][1]["verdict"] == "worse"
    assert by_rate["groups"][1]["metrics"]["step_time_ms_median"]["ci_percent"][0] < slower["ci_percent"][0]
    output = call("compare", after)[1]
    assert "warning: bucket_cap_mb=5: time_per_sample_ms varies by 15.8%" in output and "more repeats" in output


def test_one_run_a_side_is_inconclusive_and_says_how_to_get_a_verdict(tmp_path):
    arguments = (write_run(tmp_path / "b", 300), "--baseline", write_run(tmp_path / "a", 100))
    group = judged(*arguments)["groups"][1]
    assert (group["verdict"], group["ci_percent"], round(group["change_percent"])) == ("inconclusive", None, 200)
    assert "repeat=0,1,2,3,4 -m" in call("compare", *arguments)[1]
    repeats = write_repeats(tmp_path / "c", around(300))
    assert "the baseline's one run cannot" in call("compare", repeats, *arguments[1:])[1]
    assert call("compare", *arguments, "--gate", 5)[0] == 3
    assert judged(*arguments, "--gate", 5)["gate"]["more_repeats"] == 4


@pytest.mark.parametrize(
    ("times", "metric", "code", "words"),
    [
        (around(101), "step_time_ms_median", 0, "is ruled out"),
        (around(60, 0.2), "step_time_ms_median", 0, "is ruled out"),
        (around(120), "step_time_ms_median", 1, "a regression beyond 5%."),
        (around(120), "samples_per_s", 1, "fell by 16.7%"),
        (around(120), "samples_per_s:lower", 0, "is ruled out"),
        (around(102, 0.08), "step_time_ms_median", 3, "more repeats a side"),
        (around(105), "step_time_ms_median", 3, "too near the gate"),
    ],
)
def test_the_gate(before, after, times, metric, code, words):
    arguments = ("compare", write_repeats(after, times), "--baseline", before, "--gate", "5%", "--metric", metric)
    assert words in call(*arguments)[1]
    assert {call(*arguments, "--format", form)[0] for form in ("table", "json", "csv", "markdown")} == {code}


def test_failed_and_unfinished_runs_are_shown_and_never_averaged_in(before, after):
    write_repeats(after, around(100))
    (write_run(after / "5", 1) / "result.json").unlink()
    stall = {"time": 1, "finding": {"kind": "stall", "severity": "error", "message": "Rank 0 stands still."}}
    (after / "5" / "findings.jsonl").write_text(json.dumps(stall) + "\n")
    assert call("compare", after, "--baseline", before, "--gate", 5)[0] == 0
    (write_run(after / "6", 1, result=CRASH) / "env_rank0.json").unlink()
    group = judged(after, "--baseline", before)["groups"][1]
    assert (group["runs"], group["verdict"], len(group["folders"])) == (5, "same", 7)
    code, output = call("compare", after, "--baseline", before, "--gate", 5)
    assert code == 1 and "5 passed, 1 unfinished, 1 failed" in output
    assert "after/6: crash: Rank 1 died." in output and "after/5: stall: Rank 0 stands still." in output


def test_a_gate_with_nothing_to_compare_does_not_pass(before, after):
    code, output = call("compare", before, "--gate", 5)
    assert code == 3 and "nothing to compare" in output
    write_repeats(after, [1, 1], result={"status": "invalid", "error": "python=new does not exist."})
    assert call("compare", after, "--baseline", before, "--gate", 5)[0] == 3


def test_runs_that_differ_only_in_folder(before, after, tmp_path):
    write_repeats(after, around(120))
    expected = {"before": "baseline", "after": "worse"}
    assert verdicts(after, "--baseline", before) == verdicts(tmp_path, "--baseline", before) == expected
    assert verdicts(before, "--baseline", before) == {"baseline": "baseline", "candidate": "same"}
    pooled = judged(before, after)
    assert [group["runs"] for group in pooled["groups"]] == [10] and "--baseline" in pooled["notes"][0]
    assert "no new evidence" in judged(before, shutil.copytree(before, tmp_path / "copy"))["warnings"][0]


def test_groups_meet_the_baseline_of_their_config_despite_an_upgrade(tmp_path, after):
    upgraded = {"versions": {"torch": "2.14.0", "driver": "580"}, "variables": {"NCCL_ALGO": "Tree"}}
    for cap, time in {1: 100, 25: 50}.items():
        write_repeats(tmp_path / "old", around(time), job={"bucket_cap_mb": cap})
    for cap, time in {25: 60, 1: 100, 99: 10}.items():
        job = {"bucket_cap_mb": cap, "new_key": 1, "python": "new/bin/python", "output_root": "elsewhere"}
        write_repeats(after, around(time), job=job, env=upgraded)
    found = {
        (group["config"]["bucket_cap_mb"], group["verdict"], group["environment"]["torch_version"])
        for group in judged(after, "--baseline", tmp_path / "old")["groups"]
        if group["verdict"] != "baseline"
    }
    assert found == {(1, "same", "2.14.0"), (25, "worse", "2.14.0"), (99, "inconclusive", "2.14.0")}
    output = call("compare", after, "--baseline", tmp_path / "old")[1]
    assert all(words in output for words in ("NCCL_ALGO", "Tree", "new_key", "the nearest differs in bucket_cap_mb"))


def test_match_pairs_groups_across_clusters_and_within_a_sweep(tmp_path):
    for cluster, nodes, slowdown in (("ours", 1, 1.0), ("theirs", 2, 1.3)):
        for cap in (1, 25):
            job = {"bucket_cap_mb": cap, "nodes": nodes, "env": {"NCCL_DEBUG": cluster}}
            write_repeats(tmp_path / cluster, around(cap * slowdown), job=job)
    across = (tmp_path / "theirs", "--baseline", tmp_path / "ours")
    assert call("compare", *across, "--gate", 5)[0] == 3
    for arguments in (across, (tmp_path,)):
        groups = judged(*arguments, "--match", "bucket_cap_mb,workload")["groups"]
        assert [group["change_percent"] for group in groups] == [None, pytest.approx(30), None, pytest.approx(30)]
    code, output = call("compare", *across, "--match", "bucket_cap")
    assert code == 2 and "Did you mean bucket_cap_mb?" in output


def test_unrelated_runs_are_named_by_what_is_particular_to_each(tmp_path):
    jobs = [{"seed": 5}, {"steps": 7}, {"grad_accum": 3}, {"timeout_s": 9}, {"workload": {"_name_": "vlm"}}]
    for number, job in enumerate([*jobs, {"seed": 6, "origin": {"overrides": ["experiment=mine"]}}]):
        write_run(tmp_path / str(number), 100 + number, job=job)
    result = judged(tmp_path)
    words = [group["label"].split()[1:] for group in result["groups"]]
    assert sorted(words) == [[], ["grad_accum=3"], ["seed=5"], ["seed=6"], ["steps=7"], ["timeout_s=9"]]
    assert "--match workload" in result["notes"][-1]
    assert not any("All workloads" in note for note in judged(tmp_path, "--match", "workload")["notes"])


def test_a_script_that_failed_beside_a_sweep_claims_no_steps_and_no_comparison(tmp_path):
    script = {"workload": {"_name_": "script", "stop_after_steps": False}, "steps": 20, "origin": {"overrides": []}}
    write_run(tmp_path / "watched", job=script, result={"status": "failed"})
    write_repeats(tmp_path / "sweep", around(100), job={"steps": 10})
    result = judged(tmp_path)
    assert "workload=script" in [group["label"] for group in result["groups"]]
    assert not any("All workloads" in note for note in result["notes"])


def test_a_baseline_is_never_guessed(tmp_path, after):
    for torch in ("2.11", "2.12"):
        write_repeats(tmp_path / "old", around(100), env={"versions": {"torch": torch}})
    code, output = call("compare", write_repeats(after, around(100)), "--baseline", tmp_path / "old", "--gate", 5)
    assert code == 3 and "fit equally, which differ in torch_version" in output


def test_other_software_or_devices_make_another_group_and_other_variables_a_warning(before):
    write_repeats(before, around(10), env={"device_name": "H100"})
    write_repeats(before, [100.1], env={"variables": {"NCCL_ALGO": "Tree"}, "host": "another"})
    result = judged(before)
    assert [(group["label"], group["runs"]) for group in result["groups"]] == [
        ("device_name=AMD EPYC", 6),
        ("device_name=H100", 5),
    ]
    assert "averaged together, but differ in" in result["warnings"][0] and "NCCL_ALGO" in result["warnings"][0]


def test_loss_curves_that_part_fail_only_a_gate_that_asks(tmp_path, after):
    write_repeats(tmp_path / "old", around(100), losses=[3, 2, 1, 0.5])
    arguments = (write_repeats(after, around(100), losses=[3, 2.001, 1.1, 0.6]), "--baseline", tmp_path / "old")
    code, output = call("compare", *arguments, "--gate", 5)
    assert code == 0 and "parts from the baseline's at step 2, with 1.1 against 1." in output
    assert [call("compare", *arguments, "--gate", 5, "--loss-tolerance", x)[0] for x in (1, 25)] == [1, 0]
    assert judged(*arguments, "--loss-tolerance", 0)["groups"][1]["loss"]["parts_at_step"] == 1
    lossless = write_repeats(tmp_path / "lossless", around(100))
    assert call("compare", lossless, *arguments[1:], "--loss-tolerance", 1)[0] == 3


def test_scaling_efficiency_is_against_the_smallest_world_of_the_same_config(after):
    for seed, size, time in ((0, 4, 125), (0, 2, 100), (0, 16, 200), (1, 4, 50)):
        write_repeats(after, around(time), job={"seed": seed, "world_size": size, "nodes": max(1, size // 8)})
    groups = judged(after)["groups"]
    assert [group["scaling_efficiency_percent"] for group in groups] == pytest.approx([80, 100, 50, None])
    assert groups[0]["scaling_ci_percent"][0] < 80 < groups[0]["scaling_ci_percent"][1]
    assert "80.0%" in call("compare", after)[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.json", None),
        ("job.json", "[]"),
        ("result.json", '{"status": "pas'),
        ("result.json", {"metrics": [1]}),
        ("result.json", {"status": ["passed"]}),
        ("result.json", {"findings": [{"kind": "crash", "severity": "error", "message": None}]}),
        ("result.json", {"findings": [{"kind": "crash", "severity": "error", "message": "", "ranks": ["a"]}]}),
    ],
)
def test_a_damaged_run_costs_a_warning(before, tmp_path, name, text):
    (before / "multirun.yaml").touch()
    (tmp_path / "empty").mkdir()
    file = before / "2" / name
    if isinstance(text, dict):
        text = json.dumps(json.loads(file.read_text()) | text)
    file.unlink() if text is None else file.write_text(text)
    result = judged(before, tmp_path / "empty")
    assert result["groups"][0]["runs"] == 4
    assert sorted(str(before / "2") in warning for warning in result["warnings"]) == [False, True]


def test_a_value_that_is_no_number_is_left_out(before):
    write_repeats(before, [1], metrics={"samples_per_s": None})
    write_repeats(before, [2], metrics={"samples_per_s": "fast"}, env={"versions": 3, "variables": []})
    write_repeats(before, [3], metrics={"samples_per_s": "41.2"})
    result = judged(before)
    text, share = (next(line for line in result["warnings"] if word in line) for word in ("no finite number", "only"))
    assert result["groups"][0]["runs"] == 5 and "only 5 of the 8 runs" in share
    assert text.startswith(f"samples_per_s is left out of {before / '6'}, {before / '7'}:")


def test_bad_flags_are_refused_with_a_way_out(before, capsys):
    write_repeats(before, [1], metrics={"bucket_count": 2})
    code, output = call("compare", before, "--metric", "bucket_count", "--gate", 5)
    assert code == 2 and "bucket_count:lower" in output
    for text in ("-1", "nan", "five"):
        with pytest.raises(SystemExit, match="2"):
            main(["compare", str(before), f"--gate={text}"])
        assert "is no percentage" in capsys.readouterr().err


@pytest.mark.parametrize("groups", [2, 60])
def test_users_text_stays_text(after, groups):
    label = '=SUM(1,"2") | [red]*a* <b>_x_</b> `c` ![i](u) \\| &amp; \x1b[2J\nnext'
    shown = label.replace("\x1b", "\\x1b").replace("\n", "\\n")
    write_repeats(after, [100, 101], job={"label": label})
    for seed in range(1, groups):
        write_run(after / f"seed{seed}", job={"seed": seed})
    assert judged(after)["groups"][0]["label"] == f"{label} seed=0"
    assert shown in stdout(after) and "\x1b" not in stdout(after)
    rows = list(csv.DictReader(io.StringIO(stdout(after, "--format", "csv"))))
    assert (len(rows), rows[0]["label"], rows[1]["change_percent"][:4]) == (groups, f"'{shown} seed=0", "-0.4")
    tokens = MarkdownIt().enable("table").parse(stdout(after, "--format", "markdown"))
    cell = next(token for token in tokens if "SUM" in token.content)
    assert [(child.type, child.content) for child in cell.children] == [("text", f"{shown} seed=0")]


def test_of_very_many_groups_only_a_gate_reads_every_loss_curve(after):
    for seed in range(203):
        write_run(after / str(seed), job={"seed": seed}, losses=[1, 1 + (seed == 202)])
    assert "2 more groups were not read" in call("compare", after)[1]
    assert call("compare", after, "--loss-tolerance", 1)[0] == 1


def test_runs_without_a_step_time_name_their_metrics(after):
    for size in (2, 4):
        write_run(after / str(size), job={"world_size": size}, metrics=NO_STEPS | {"score": size})
    output = call("compare", after)[1]
    assert "--metric: score" in output and "inconclusive" not in output


@pytest.mark.parametrize("metric", ["busbw_gbps_mean", "link_busbw_gbps_min"])
def test_runs_of_collectives_are_judged_by_their_bandwidth(before, tmp_path, metric):
    for side, rate in (("old", 10), ("new", 8)):
        for repeat, gbps in enumerate(around(rate)):
            metrics = {**NO_STEPS, metric: gbps, "latency_us": 30}
            env = {"variables": {"NCCL_DEBUG_FILE": f"{side}/{repeat}/nccl_rank0.txt"}}
            write_run(tmp_path / side / str(repeat), job={"seed": 1}, metrics=metrics, env=env)
    arguments = (tmp_path / "new", "--baseline", tmp_path / "old")
    result = judged(*arguments)
    assert (result["groups"][1]["metric"], result["groups"][1]["verdict"], result["warnings"]) == (metric, "worse", [])
    code, output = call("compare", *arguments, "--gate", 5)
    assert code == 1 and "latency_us" in output and "no step time" not in output
    assert f"Compare these apart, by {metric}" in call("compare", before, tmp_path / "new")[1]


@pytest.mark.parametrize("name", ["{number}", "python={python},repeat={repeat}"])
@pytest.mark.parametrize("is_first_lost", [False, True])
def test_the_side_that_a_sweep_names_first_is_the_baseline(after, name, is_first_lost):
    for number in range(is_first_lost, 10):
        repeat, is_new = divmod(number, 2)
        job = {"python": "new/bin/python" if is_new else "old/bin/python", "repeat": repeat}
        run = write_run(after / name.format(number=number, **job), around(100 + 20 * is_new)[repeat], job=job)
        (run / ".hydra").mkdir()
        (run / ".hydra" / "hydra.yaml").write_text(f"hydra:\n  job:\n    num: {number}\n")
    (after / "multirun.yaml").touch()
    assert call("compare", after, "--gate", 5)[0] == 1
    assert "in python=new/bin/python, against python=old/bin/python." in call("compare", after, "--gate", 50)[1]


def test_a_sweep_that_grew_keeps_its_baseline(after):
    for name, cap in (("0", 25), ("0-2", 1), ("1", 100)):
        write_run(after / name, job={"bucket_cap_mb": cap})
    (after / "multirun.yaml").touch()
    assert verdicts(after)["bucket_cap_mb=25"] == "baseline"


def test_a_refusal_shows_a_folders_text_as_text(after, tmp_path):
    write_run(after, job={"env": {"\x1b[2J": "1"}}, metrics={"\x1b[2J": 1})
    newer = write_run(tmp_path / "newer", job={"format_version": "\x1b[2J"})
    for arguments in ((after, "--metric", "?"), (after, "--match", "?"), (newer,)):
        code, output = call("compare", *arguments)
        assert code == 2 and "\\x1b[2J" in output and "\x1b" not in output


@pytest.mark.parametrize("label", ["1. try", "2) try", "- try", "+ try"])
def test_a_label_begins_no_list_in_markdown(before, label):
    write_run(before / "9", job={"label": label})
    tokens = MarkdownIt().parse(stdout(before, "--format", "markdown", "--gate", 5))
    assert any(child.content.startswith(f"{label}: one run") for token in tokens for child in token.children or ())
