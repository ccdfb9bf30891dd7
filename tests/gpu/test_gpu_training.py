import json

import pytest

from harness import SPECIMENS, TINY_REDUCER, Lab

pytestmark = pytest.mark.gpu
SFT = ("workload=sft", "steps=4", "warmup_steps=1", "workload.learning_rate=1e-3")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_bucket_study_on_nccl(lab, world_size):
    jobs = lab("workload=reducer", "bucket_cap_mb=25,100", f"world_size={world_size}", "-m").passed().jobs
    assert [(job.result["backend"], job.result["metrics"]["bucket_count"]) for job in jobs] == [
        ("nccl", 5),
        ("nccl", 2),
    ]
    assert all(
        0 < int(row["backward_gpu_us"]) < int(row["step_gpu_us"]) for row in jobs[0].table("iterations_rank0.csv")
    )
    assert all(int(row["ready_gpu_us"]) <= int(row["done_gpu_us"]) for row in jobs[0].table("buckets_rank0.csv"))
    devices = {jobs[0].json(f"env_rank{rank}.json")["device_id"] for rank in range(world_size)}
    warned = any(finding["kind"] == "oversubscribed" for finding in jobs[0].result["findings"])
    assert warned == (len(devices) < world_size)


@pytest.mark.parametrize("delay", ["backward_delay_ms=10", "sleep_cycles=20000000"])
def test_the_delay_is_on_the_device(lab, delay):
    row = lab(*TINY_REDUCER, "world_size=1", f"workload.{delay}").passed().table("iterations_rank0.csv")[-1]
    assert int(row["sleep_cycles"]) > 0 and int(row["backward_gpu_us"]) > 25_000


def test_sft_gives_the_cpus_losses_on_one_and_two_ranks(lab):
    reference = [step["loss"] for step in lab(*SFT, "device=cpu").passed().steps()]
    for overrides in ("world_size=1 grad_accum=2", "workload.num_workers=2", "backend=gloo", "launcher=torchrun"):
        run = lab(*SFT, *overrides.split()).passed()
        assert [step["loss"] for step in run.steps()] == pytest.approx(reference, rel=1e-3)
        assert 0 < run.steps()[-1]["memory_allocated_mib"] <= run.steps()[-1]["memory_reserved_mib"]


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"precision={name}" for name in ("tf32", "bf16", "fp16", "bf16_mixed", "fp16_mixed")),
        *(f"comm_hook={name} bucket_cap_mb=0.1 log_buckets=true" for name in ("fp16", "bf16", "powersgd")),
        "static_graph=true grad_accum=2 max_grad_norm=0.5",
        "profile=nsys",
    ],
)
def test_the_gradient_is_right(lab, overrides):
    assert lab(*SFT, *overrides.split()).passed().check("gradient_matches")["passed"]


def test_dropout_passes_and_a_wrong_gradient_fails(lab):
    sweep = lab(
        *SPECIMENS,
        "workload=specimen",
        "workload.dropout=0.3",
        "workload.flaw=none,scaled_gradient",
        "precision=bf16_mixed",
        "-m",
    )
    assert [job.check("gradient_matches")["passed"] for job in sweep.jobs] == [True, False]


def test_the_trace_has_kernels(lab):
    trace = json.loads((lab(*SFT, "profile=torch").passed().path / "traces" / "trace_rank1.json").read_text())
    assert any(event.get("cat") == "kernel" and "nccl" in event["name"] for event in trace["traceEvents"])


def test_nccl_listens_on_loopback_only(lab):
    info = lab(*SPECIMENS, "workload=inspector").passed().result["info"]
    assert info["listening_0"] and {*info["listening_0"], *info["listening_1"]} <= {"127.0.0.1", "::1"}
