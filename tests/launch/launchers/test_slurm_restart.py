import pytest

pytestmark = pytest.mark.usefixtures("slurm")


def test_a_job_that_lost_a_rank_is_queued_again(lab):
    job = ("workload=mlp", "launcher=slurm", "world_size=1", "steps=5", "checkpoint_every=4", "max_restarts=1")
    run = lab(*job, "fault=kill", "fault.rank=0", "fault.step=6").passed()
    assert [step["step"] for step in run.steps()] == list(range(8))
    assert run.result["metrics"]["steps_lost"] == 2
    assert len(list((run.path / "slurm").glob("*_submission.sh"))) == 2
