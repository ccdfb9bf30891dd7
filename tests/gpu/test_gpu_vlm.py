import pytest

from harness import Lab

pytestmark = pytest.mark.gpu
TEXT_ONLY = ("workload=vlm", "workload.assignment=text_only", "workload.freeze_vision=false", "grad_accum=2")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def test_the_half_billion_shape_trains_on_17_patches(lab):
    options = ("workload.trace_chunks=true", "workload.sync_each_chunk=true", "verify=true", "grad_accum=2")
    run = lab("workload=vlm", "workload.model=llava-onevision-0.5b", "precision=bf16", *options).passed()
    metrics = run.result["metrics"]
    assert (run.result["backend"], metrics["max_patches_rank0"], metrics["max_patches_rank1"]) == ("nccl", 17, 2)
    assert all(run.check(name)["passed"] for name in ("replicas_equal", "gradient_matches", "chunks_match"))
    assert metrics["memory_peak_mib_rank0"] > metrics["memory_peak_mib_rank1"]
    last = run.table("chunks_rank0.csv")[-1]
    allocated, reserved, free, total = (
        float(last[f"memory_{kind}_mib"]) for kind in ("allocated", "reserved", "free", "total")
    )
    assert last["event"] == "exit" and 0 < allocated <= reserved <= total - free


def test_the_answer_loss_is_the_cpus(lab):
    common = ("workload=vlm", "workload.loss=answer", "grad_accum=1", "workload.learning_rate=1e-3")
    cpu, gpu = ([step["loss"] for step in lab(*common, f"device={d}").passed().steps()] for d in ("cpu", "cuda"))
    assert gpu == pytest.approx(cpu, rel=1e-3)


def test_a_rank_without_images_needs_find_unused_parameters(lab):
    assert lab(*TEXT_ONLY).passed().check("gradient_matches")["passed"]
    finding = lab(*TEXT_ONLY, "find_unused_parameters=false", "hang_timeout_s=10").result["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("unused_parameters", [1])
