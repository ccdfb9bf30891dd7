import pytest

from harness import SPECIMENS

FEEDER = (*SPECIMENS, "workload=feeder", "steps=4", "warmup_steps=1")


def test_batches_taken_ahead_give_the_same_losses_and_none_is_taken_beyond_the_last(lab):
    ahead, plain = lab(*FEEDER, "grad_accum=2", "workload.ahead=true,false", "-m").passed().jobs
    assert [step["loss"] for step in ahead.steps()] == [step["loss"] for step in plain.steps()]
    assert ahead.result["info"]["on_main_thread"] == [True] * 2 + [False] * 8
    assert plain.result["info"]["on_main_thread"] == [True] * 10


def test_input_that_is_too_slow_to_hide_is_still_diagnosed(lab):
    run = lab(*FEEDER, "steps=6", "workload.load_ms=200").passed()
    (finding,) = (finding for finding in run.result["findings"] if finding["kind"] == "straggler")
    assert (finding["ranks"], finding["cause"]) == ([1], "input")
    assert run.result["metrics"]["input_percent"] > 50


def test_an_error_in_the_thread_is_the_crash_of_the_step_that_needed_the_batch(lab):
    finding = lab(*FEEDER, "workload.flaw=exception").result["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("crash", [1], 3)
    assert "feeders.py" in finding["where"] and "an unreadable row" in finding["message"]


def test_running_out_of_batches_in_the_thread_is_explained(lab):
    assert "ran out of batches on rank 0 at step 3" in lab(*FEEDER, "workload.flaw=few_batches").result["error"]


def test_a_measured_step_that_compiles_is_named_and_counts(lab):
    run = lab(*FEEDER, "workload.flaw=late_compile", "verify=false").passed()
    steps, metrics = [run.steps(rank) for rank in range(2)], run.result["metrics"]
    assert [step["step"] for step in steps[0] if "compile_ms" in step] == [2]
    assert metrics["compiling_steps"] == 1 and metrics["compile_time_s"] >= 0.5
    assert metrics["step_time_ms_max"] == max(own[index]["step_time_ms"] for own in steps for index in (1, 2, 3, 4))
    (note,) = run.result["notes"]
    assert "measured step 2." in note and "warmup_steps=3" in note


def test_the_summary_gives_a_ranks_rate_and_its_share_of_the_devices(lab):
    metrics = lab(*FEEDER).passed().result["metrics"]
    assert metrics["tflops_per_s"] == pytest.approx(1000 * metrics["tokens_per_s"] / 2 / 1e12)
    assert metrics["matmul_percent"] == pytest.approx(100 * metrics["tflops_per_s"] / metrics["matmul_tflops_per_s"])
    assert "compile_time_s" not in metrics
