import shutil
import subprocess
import sys

import pytest

import ddp_lab
from ddp_lab.analysis.summary import summarise
from harness import SPECIMENS, call
from made_up_runs import write_steps


@pytest.fixture(scope="module")
def sweep(module_lab):
    overrides = ("precision=fp32,bf16", "workload.flaw=none,exception", "steps=3", "label='[red]x'")
    return module_lab(*SPECIMENS, "workload=specimen", *overrides, "-m")


def test_the_table_has_the_keys_that_differ_and_the_metrics(sweep):
    code, output = call("compare", sweep.path)
    lines = [line.split() for line in output.splitlines()]
    assert code == 0
    assert lines[0][:5] == ["run", "workload.flaw", "precision", "status", "time_per_sample_ms"]
    assert lines[2][:4] == ["0", "none", "fp32", "passed"] and lines[5][:4] == ["3", "exception", "bf16", "failed"]
    assert float(lines[2][4]) == pytest.approx(1e3 / sweep.jobs[0].result["metrics"]["samples_per_s"], rel=1e-3)
    assert "1, 3: crash:" in output


def test_a_metric_can_be_chosen(sweep):
    assert call("compare", sweep.path / "0", "--metric", "loss_last")[1].split()[:3] == ["run", "status", "loss_last"]
    code, output = call("compare", sweep.path, "--metric", "los_last")
    assert code == 2 and "Did you mean loss_last?" in output


def test_unfinished_and_unreadable_runs_cost_no_comparison(sweep, tmp_path):
    copy = shutil.copytree(sweep.path, tmp_path / "copy")
    (copy / "0" / "result.json").unlink()
    (copy / "1" / "job.json").write_text('{"format_ver')
    (copy / "2" / "job.json").write_text((copy / "2" / "job.json").read_text().replace("[red]x", "[/b]y"))
    code, output = call("compare", copy)
    assert code == 0
    assert "unfinished" in output and "warning:" in output and "[red]x" in output and "[/b]y" in output


def test_a_folder_without_runs_is_refused(tmp_path):
    assert call("compare", tmp_path)[0] == call("compare", tmp_path / "absent")[0] == 2


def test_a_newer_format_is_refused_with_the_reason(sweep, tmp_path):
    job = shutil.copytree(sweep.path / "0", tmp_path / "copy") / "job.json"
    job.write_text(job.read_text().replace('"format_version": 1', '"format_version": 99'))
    code, output = call("compare", job.parent)
    assert code == 2 and "Upgrade ddp_lab" in output


def test_compare_loads_neither_torch_nor_what_a_run_names(sweep):
    code = "import sys; from ddp_lab.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "compare", sweep.path], text=True, timeout=60)
    assert "passed" in output and not {"torch", "specimens"} & set(output.split())


def test_load_runs(sweep, tmp_path):
    copy = shutil.copytree(sweep.path, tmp_path / "copy")
    with (copy / "0" / "metrics_rank1.jsonl").open("a") as file:
        file.write('{"step": 6, "warm')
    runs, steps = ddp_lab.load_runs([copy, copy / "0"])
    assert runs[["run", "status", "precision", "workload.flaw"]].values.tolist()[3] == [
        "3",
        "failed",
        "bf16",
        "exception",
    ]
    assert len(runs) == 4 and steps[steps.run == "0"].groupby("rank").size().tolist() == [6, 6]
    slowest = steps[(steps.run == "0") & ~steps.warmup].groupby("step").step_time_ms.max()
    assert runs.step_time_ms_median[0] == pytest.approx(slowest.median())
    assert len(ddp_lab.load_runs(str(copy)).runs) == 4


def test_a_step_lasts_as_long_as_on_its_slowest_rank(tmp_path):
    def rank(*times):
        return [{"step": i, "warmup": i == 0, "step_time_ms": t, "samples": 2} for i, t in enumerate(times)]

    metrics = summarise(write_steps(tmp_path, [rank(900, 10, 40, 20, 5000), rank(800, 30, 10, 30)]))
    assert [metrics[f"step_time_ms_{name}"] for name in ("min", "median", "p95", "max")] == [30, 30, 39, 40]
    assert (metrics["samples_per_s"], metrics["total_steps"], metrics["total_time_s"]) == (120, 4, 1.0)


def test_every_public_name_exists():
    assert [getattr(ddp_lab, name).__name__ for name in ddp_lab.__all__] == ddp_lab.__all__
