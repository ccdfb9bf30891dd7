import pytest

from harness import FIXTURES, Lab

pytestmark = pytest.mark.gpu


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def test_every_fault_is_caught_on_four_nccl_ranks(lab):
    sweep = lab("experiment=fault_drill", "hang_timeout_s=3", "-m")
    print(sweep.output.rpartition("Run folder")[2])
    assert [job.result["drill"]["caught"] for job in sweep.jobs] == [True] * 14, sweep.output
    assert {job.result["backend"] for job in sweep.jobs} == {"nccl"}


@pytest.mark.parametrize(
    ("flaw", "kinds"), [("none", []), ("slow_device", ["straggler"]), ("unused", ["unused_parameters"])]
)
def test_a_script_on_nccl(lab, flaw, kinds):
    outcome = lab("watch", "hang_timeout_s=20", "--", FIXTURES / "scripts" / "on_gpu.py", flaw)
    findings = [finding for finding in outcome.result["findings"] if finding["kind"] != "oversubscribed"]
    logs = outcome.output
    assert [(finding["kind"], finding["ranks"]) for finding in findings] == [(kind, [1]) for kind in kinds], logs
    assert outcome.result["notes"] == [], logs
    assert flaw == "unused" or len(outcome.steps()) == 16
