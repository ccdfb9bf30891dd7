import pytest

from harness import FIXTURES, Lab, Outcome

pytestmark = pytest.mark.gpu


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def test_a_workload_is_tuned_on_nccl(lab):
    keys = ("workload.param_count=16", "workload.param_mib=2", "workload.backward_delay_ms=1", "comm_hook=bf16")
    outcome = lab("tune", "workload=reducer", *keys, "--best", 2, "--repeats", 2).passed()
    print(outcome.output)
    probe = outcome.json("probe/probe_rank0.json")
    assert (probe["backend"], probe["on_gpu"], probe["hook_timed"]) == ("nccl", True, True)
    (ready,), (queued,) = probe["backwards"][-1]["ready_ms"], probe["backwards"][-1]["queued_ms"]
    assert ready[0] - ready[-1] > 10  # the delays, which only the device sees
    assert all(host < device + 0.5 for host, device in zip(queued, ready, strict=True))
    predicted = {size["bucket_cap_mb"]: size["bucket_bytes"] for size in outcome.json("tuning.json")["sizes"]}
    for run in Outcome(0, "", outcome.path / "confirm").jobs:
        sizes = [int(row["bucket_bytes"]) for row in run.table("buckets_rank0.csv") if row["iteration"] == "0"]
        assert sizes == predicted[run.json("job.json")["bucket_cap_mb"]]


def test_a_script_is_probed_and_stopped_on_nccl(lab, capfd):
    outcome = lab("tune", "steps=5", "--repeats", 0, "--", FIXTURES / "scripts" / "on_gpu.py", "none").passed()
    print(outcome.output)
    probe = Outcome(0, "", outcome.path / "probe")
    assert [len(probe.steps(rank)) for rank in range(2)] == [8, 8]
    assert (probe.result["backend"], probe.result["notes"], outcome.json("tuning.json")["notes"]) == ("nccl", [], [])
    assert "destroy_process_group() was not called" not in capfd.readouterr().err
