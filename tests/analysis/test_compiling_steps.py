from ddp_lab.analysis.summary import summarise
from made_up_runs import write_steps


def line(step, ms, **others):
    return {"step": step, "warmup": False, "step_time_ms": ms, "loss": float(step), "flops": 10**12, **others}


def test_a_step_in_which_any_rank_compiled_counts_like_any_other(tmp_path):
    metrics = summarise(
        write_steps(tmp_path, [[line(0, 9000), line(1, 500)], [line(0, 9000, compile_ms=8500), line(1, 400)]])
    )
    assert (metrics["step_time_ms_max"], metrics["step_time_ms_mean"], metrics["loss_mean"]) == (9000, 4750, 0.5)
    assert round(metrics["tflops_per_s"], 4) == round(2 / 9.5, 4)
    assert (metrics["compiling_steps"], metrics["compile_time_s"], metrics["total_time_s"]) == (1, 8.5, 9.5)


def test_a_job_whose_every_step_compiled_still_has_times(tmp_path):
    metrics = summarise(write_steps(tmp_path, [[line(0, 9000, compile_ms=8500)]]))
    assert (metrics["step_time_ms_median"], metrics["compiling_steps"]) == (9000, 1)
