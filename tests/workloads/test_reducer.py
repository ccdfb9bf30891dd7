import subprocess
import sys

import pytest

from harness import SPECIMENS, TINY_REDUCER

MIB = 2**20


@pytest.fixture(scope="module")
def study(module_lab):
    return module_lab("workload=reducer", "bucket_cap_mb=25,100", "-m").passed().jobs


def test_caps_of_25_and_100_give_different_layouts(study):
    assert [job.result["metrics"]["bucket_count"] for job in study] == [5, 2]
    for job in study:
        buckets = [row for row in job.table("buckets_rank1.csv") if row["iteration"] == "0"]
        assert [int(row["bucket_bytes"]) for row in buckets] == job.json("logging_rank1.json")["rebuilt_bucket_sizes"]
        assert [row["is_last"] for row in buckets] == ["0"] * (len(buckets) - 1) + ["1"]
        assert sum(int(row["parameter_count"]) for row in buckets) == 32
        assert all(0 < int(row["ready_host_us"]) <= int(row["done_host_us"]) for row in buckets)


def test_the_iterations_file(study):
    rows = study[0].table("iterations_rank1.csv")
    assert [row["iteration"] for row in rows] == list("01234")
    assert int(rows[0].pop("backward_host_us")) > 0 and int(rows[0].pop("optimizer_host_us")) > 0
    assert rows[0] == {
        "rank": "1",
        "config": "device=cpu workload=reducer bucket_cap_mb=25",
        "iteration": "0",
        "param_mib": "4",
        "param_count": "32",
        "bucket_cap_mb": "25",
        "sleep_cycles": "0",
        "find_unused": "0",
        "static_graph": "0",
        "add_unused": "0",
        "backward_gpu_us": "",
        "step_gpu_us": "",
        "correct": "1",
    }


def test_the_logging_file(study):
    log = study[0].json("logging_rank0.json")
    assert (log["replicas_equal"], log["has_rebuilt_buckets"], log["parameter_bytes"]) == (True, 1, 128 * MIB)
    assert log["prev_iteration_grad_ready_order_indices"] == list(range(31, -1, -1))
    assert 0 < log["avg_backward_overlap_time_ns"] <= log["avg_backward_comm_time_ns"]


def test_the_result_keeps_the_contract(study):
    result = study[0].result
    expected = {"format_version": 1, "status": "passed", "workload": "reducer", "world_size": 2, "backend": "gloo"}
    assert result.items() >= (expected | {"launcher": "local", "precision": "fp32", "drill": None}).items()
    assert [check["passed"] for check in result["checks"]] == [True] * 4
    assert result["metrics"]["comm_hidden_ms_median"] > 0 and result["metrics"]["comm_exposed_ms_median"] > 0


def test_a_delay_spaces_the_buckets(lab):
    run = lab(*TINY_REDUCER, "bucket_cap_mb=0.0625", "workload.backward_delay_ms=10", "label=a, b").passed()
    rows = [row for row in run.table("buckets_rank0.csv") if row["iteration"] == "1"]
    assert [int(row["ready_host_us"]) >= 10_000 * (index + 1) for index, row in enumerate(rows)] == [True] * 4
    assert rows[0]["config"] == "a, b"


@pytest.mark.parametrize(
    "overrides",
    [
        "world_size=1",
        "world_size=3 grad_accum=3",
        "world_size=5 precision=bf16",
        "precision=fp16 workload.param_mib=0.001",
        "precision=fp16_mixed comm_hook=fp16",
        "comm_hook=powersgd bucket_cap_mb=0.1",
        "steps=1 warmup_steps=0",
    ],
)
def test_the_gradient_equals_the_closed_form(lab, overrides):
    run = lab(*TINY_REDUCER, *overrides.split()).passed()
    assert run.check("gradient_closed_form")["passed"]
    assert {row["correct"] for row in run.table("iterations_rank0.csv")} == {"1"}


def test_a_misplaced_gradient_fails_the_closed_form(lab):
    outcome = lab(*SPECIMENS, *TINY_REDUCER, "workload._target_=specimens.OffByOneReducer")
    assert outcome.code == 1 and outcome.check("gradient_closed_form")["passed"] is False
    assert {row["correct"] for row in outcome.table("iterations_rank0.csv")} == {"0"}


def test_it_needs_neither_transformers_nor_hydra_in_its_ranks():
    code = "import sys, ddp_lab.launch.rank, ddp_lab.launch.runner\n"
    code += "import ddp_lab.training.session, ddp_lab.workloads.reducer.study\n"
    output = subprocess.check_output([sys.executable, "-c", code + "print(*sys.modules)"], text=True, timeout=120)
    assert "torch" in output.split()
    assert not {"transformers", "datasets", "hydra", "omegaconf", "pandas"} & set(output.split())
