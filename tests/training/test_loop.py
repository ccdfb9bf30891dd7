import json

import pytest
import torch

from ddp_lab.training.gradient_norm import GradientNorm
from ddp_lab.training.metrics.clock import StepClock
from harness import ROOT, SPECIMENS, TINY_REDUCER

SPECIMEN = (*SPECIMENS, "workload=specimen", "steps=4", "warmup_steps=1")
SFT = ("workload=sft", "steps=3", "warmup_steps=0", "workload.learning_rate=1e-3")


@pytest.fixture(scope="module")
def one_process(module_lab):
    return module_lab(*SFT, "world_size=1", "workload.batch_size=8").passed().steps()


@pytest.mark.parametrize(
    ("world_size", "grad_accum", "no_sync"),
    [(1, 4, True), (2, 1, True), (2, 2, True), (2, 4, False), (4, 1, True), (4, 2, True)],
)
def test_the_same_global_batch_gives_the_same_loss_and_gradient(lab, one_process, world_size, grad_accum, no_sync):
    batch_size = 8 // (world_size * grad_accum)
    overrides = (f"world_size={world_size}", f"grad_accum={grad_accum}", f"no_sync={no_sync}")
    run = lab(*SFT, *overrides, f"workload.batch_size={batch_size}").passed()
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in run.steps()] == pytest.approx([step[name] for step in one_process], rel=1e-4)
    assert run.check("gradient_matches")["passed"]
    assert run.result["metrics"]["global_batch_samples"] == 8


@pytest.mark.parametrize(("no_sync", "reductions"), [(True, 1), (False, 3)])
def test_no_sync_reduces_once_an_update(lab, no_sync, reductions):
    run = lab(*SPECIMEN, "grad_accum=3", f"no_sync={no_sync}", "log_buckets=true").passed()
    assert len(run.table("buckets_rank0.csv")) == 4 * reductions


def test_clipping_limits_the_update(lab):
    free, clipped = lab(*TINY_REDUCER, "max_grad_norm=null,0.5", "-m").passed().jobs
    norm = free.steps()[0]["grad_norm"]
    assert clipped.steps()[0]["grad_norm"] == norm > 1  # it is reported as it was before clipping
    # The loss is linear in the weights, which start at zero.
    assert clipped.steps()[1]["loss"] == pytest.approx(free.steps()[1]["loss"] * 0.5 / norm, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64, torch.float16])
def test_the_norm_takes_any_gradient_and_does_not_overflow(dtype):
    weight, clock = torch.nn.Parameter(torch.zeros(4, dtype=dtype)), StepClock(torch.device("cpu"))
    weight.grad = torch.full_like(weight, 2**15)
    clock.start("input")
    with GradientNorm([weight], torch.optim.SGD([weight]), clock).around_update(None) as norm:
        assert norm == 2**16


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16_mixed", "fp16_mixed"])
def test_each_precision_trains_close_to_float32_but_not_the_same(lab, one_process, precision):
    run = lab(*SFT, f"precision={precision}", "grad_accum=2").passed()
    losses, exact = ([step["loss"] for step in steps] for steps in (run.steps(), one_process))
    assert losses == pytest.approx(exact, rel=0.1 if precision == "fp16" else 0.01)  # fp16 has its own epsilon
    assert losses != pytest.approx(exact, rel=1e-7) and losses[-1] < losses[0]
    assert run.check("gradient_matches")["passed"]
    assert ("loss_scale" in run.steps()[0]) == (precision == "fp16_mixed")


def test_rounding_under_autocast_gives_no_false_alarm(lab):
    run = lab("workload=sft", "steps=1", "warmup_steps=1", "precision=bf16_mixed", "seed=1").passed()
    assert run.check("gradient_matches")["passed"]


def test_loss_scaling_skips_overflows_and_verifies_a_later_update(lab):
    run = lab(*SPECIMEN, "precision=fp16_mixed", "steps=12").passed()
    steps = run.steps()
    assert steps[0]["skipped"] and steps[1]["loss_scale"] == steps[0]["loss_scale"] / 2
    assert run.check("gradient_matches")["passed"] and not steps[run.check("gradient_matches")["step"]]["skipped"]


@pytest.mark.parametrize(
    "overrides",
    [
        "comm_hook=fp16",
        "comm_hook=powersgd bucket_cap_mb=0.05",
        "comm_hook=powersgd grad_accum=2 no_sync=false",
        "comm_hook=powersgd grad_accum=2 static_graph=true log_buckets=true",
        "comm_hook=powersgd precision=bf16",
        "static_graph=true grad_accum=3",
        "find_unused_parameters=true gradient_as_bucket_view=true grad_accum=2",
    ],
)
def test_ddp_options_give_the_right_gradient(lab, overrides):
    run = lab(*SFT, "steps=5", *overrides.split()).passed()
    assert run.check("gradient_matches")["passed"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("comm_hook=bf16", "only on NCCL"),
        ("comm_hook=powersgd precision=fp16_mixed", "error feedback"),
        ("precision=tf32", "needs an Ampere GPU"),
        ("backend=nccl device=auto env.CUDA_VISIBLE_DEVICES=", "backend=nccl needs a GPU"),
        ("device=cuda env.CUDA_VISIBLE_DEVICES=", "finds no GPU"),
        ("profile=nsys device=auto env.CUDA_VISIBLE_DEVICES=", "profile=nsys needs a GPU"),
    ],
)
def test_what_cannot_run_here_is_unsupported(lab, overrides, expected):
    outcome = lab(*TINY_REDUCER, *overrides.split())
    assert (outcome.code, outcome.result["status"]) == (2, "unsupported")
    assert expected in outcome.result["error"] and "Traceback" not in outcome.output


def test_dropout_and_batch_norm_give_no_false_alarm(lab):
    run = lab(*SPECIMEN, "workload.dropout=0.5", "workload.batch_norm=true", "world_size=3", "grad_accum=2").passed()
    assert [check["passed"] for check in run.result["checks"]] == [True, True, True]


@pytest.mark.parametrize(
    ("overrides", "failing", "detail"),
    [
        ("workload.flaw=learning_rate world_size=3 verify=false", ["replicas_equal"], "differ on rank 1"),
        ("workload.flaw=scaled_gradient", ["gradient_matches"], "0.weight"),
        ("workload.flaw=scaled_gradient precision=bf16 comm_hook=fp16", ["gradient_matches"], "0.weight"),
        ("workload.flaw=scaled_gradient comm_hook=powersgd", ["gradient_matches"], "projection"),
        ("workload.flaw=no_reduction", ["replicas_equal", "gradient_matches"], "between the ranks"),
        ("workload.flaw=nan", ["weights_finite"], "NaN or infinity in 0.weight"),
    ],
)
def test_a_broken_run_fails_its_check(lab, overrides, failing, detail):
    outcome = lab(*SPECIMEN, *overrides.split())
    assert (outcome.code, outcome.result["status"]) == (1, "failed")
    assert [check["name"] for check in outcome.result["checks"] if not check["passed"]] == failing
    assert detail in outcome.check(failing[0])["detail"]


@pytest.mark.parametrize(
    "flaw", ["spectral_norm", "sparse", "annealed", "numpy", "head_only precision=fp16_mixed steps=12"]
)
def test_ordinary_models_and_losses_pass_every_check(lab, flaw):
    run = lab(*SPECIMEN, "grad_accum=2", *f"workload.flaw={flaw}".split()).passed()
    assert [check["passed"] for check in run.result["checks"]] == [True, True, True]
    assert [finding["kind"] for finding in run.result["findings"]] in ([], ["oversubscribed"])


def test_a_loss_that_one_process_cannot_replay_is_not_checked(lab):
    check = lab(*SPECIMEN, "workload.flaw=collective").passed().check("gradient_matches")
    assert check["passed"] is None and "collective" in check["detail"]


def test_a_loss_that_is_no_mean_is_explained(lab):
    assert "returned shape [2]" in lab(*SPECIMEN, "workload.flaw=no_mean").result["error"]


def test_running_out_of_batches_is_explained(lab):
    outcome = lab(*SPECIMEN, "workload.flaw=few_batches")
    assert (outcome.code, outcome.result["status"]) == (2, "invalid")
    assert "ran out of batches on rank 0 at step 3" in outcome.output


def test_a_steps_phases_add_up_to_its_time(lab):
    steps = lab(*SPECIMEN).passed().steps(1)
    assert [(step["step"], step["warmup"]) for step in steps] == [(index, index == 0) for index in range(5)]
    for step in steps:
        phases = [step[f"{name}_ms"] for name in ("input", "forward", "backward", "optimizer")]
        assert min(phases) > 0 and sum(phases) == pytest.approx(step["step_time_ms"], abs=0.01)


def test_the_profiler_traces_the_measured_steps_of_each_rank(lab):
    run = lab(*SPECIMEN, "profile=torch").passed()
    for rank in range(2):
        trace = json.loads((run.path / "traces" / f"trace_rank{rank}.json").read_text())
        names = [event["name"] for event in trace["traceEvents"]]
        assert trace["distributedInfo"]["rank"] == rank
        assert sum(name.startswith("ProfilerStep#") for name in names) == 4
        assert "gloo:all_reduce" in names


@pytest.mark.slow
def test_a_compiled_model_gives_the_right_gradient_and_its_dropout_no_false_alarm(lab):
    overrides = ("compile=true", "workload.flaw=numpy", "workload.dropout=0,0.5", "env.TORCH_LOGS=graph_code")
    sweep = lab(*SPECIMEN, *overrides, "-m").passed()
    jobs = sweep.jobs
    assert "the first step can take minutes" in sweep.output
    assert [job.check("gradient_matches")["passed"] for job in jobs] == [True, None]
    assert "TRACED GRAPH" in (jobs[0].path / "log_rank0.txt").read_text()


def test_a_long_compilation_at_any_step_is_no_hang(lab):
    run = lab(*SPECIMEN, "workload.flaw=late_compile", "hang_timeout_s=2", "verify=false").passed()
    assert len(run.steps()) == 5


def test_the_example_in_the_docs_runs_and_learns(lab):
    run = lab("--config-dir", ROOT / "examples", "workload=spirals", "workload.width=32", "steps=100").passed()
    assert run.steps()[-1]["loss"] < run.steps()[0]["loss"] * 0.8
    assert run.check("gradient_matches")["passed"]
    assert (ROOT / "examples" / "spirals.py").read_text() in (ROOT / "docs" / "own-workload.md").read_text()
