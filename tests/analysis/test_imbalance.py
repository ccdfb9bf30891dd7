from ddp_lab.analysis.summary import summarise
from made_up_runs import write_steps


def lines(*compute_ms, **others):
    return [
        {"step": step, "warmup": step == 0, "step_time_ms": 100.0, "compute_ms": ms, **others}
        for step, ms in enumerate(compute_ms)
    ]


def test_a_rank_waits_for_as_long_as_the_busiest_computes_beyond_it(tmp_path):
    metrics = summarise(
        write_steps(tmp_path, [lines(1, 90, 80, memory_peak_mib=7), lines(99, 10, 20, memory_peak_mib=3)])
    )
    assert [metrics[f"compute_ms_rank{rank}"] for rank in range(2)] == [85, 15]
    assert [metrics[f"wait_ms_rank{rank}"] for rank in range(2)] == [0, 70]
    assert [metrics[f"memory_peak_mib_rank{rank}"] for rank in range(2)] == [7, 3]
    assert metrics["wait_percent"] == 35


def test_nothing_is_said_of_waiting_when_a_rank_is_silent(tmp_path):
    metrics = summarise(write_steps(tmp_path, [[], lines(1, 90), lines(1, 10)]))
    assert metrics["total_steps"] == 2 and not any("wait" in name or "rank" in name for name in metrics)
