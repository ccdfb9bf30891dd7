import pytest

from harness import SPECIMENS, Lab

pytestmark = pytest.mark.gpu


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def losses(outcome):
    return [step["loss"] for step in outcome.steps()]


def test_trainer_passes_every_check_on_nccl(lab):
    outcome = lab("workload=trainer", "precision=fp16_mixed").passed()
    assert outcome.result["backend"] == "nccl"
    assert [check["passed"] or check["known_bug"] for check in outcome.result["checks"]] == [True] * 11
    assert "products float16, gradients float32, loss scaling on" in outcome.check("training")["detail"]
    env = outcome.json("env_rank1.json")
    assert (env["args_n_gpu"], env["accelerator_distributed_type"]) == (1, "MULTI_GPU")


def test_trainer_turns_tf32_on_and_off(lab):
    outcome = lab("workload=trainer", "workload.check=training", "precision=tf32").passed()
    assert "TF32 on;" in outcome.check("training")["detail"]


@pytest.mark.parametrize("more", ["precision=fp16_mixed", "comm_hook=powersgd"])
def test_a_restart_keeps_the_gpus_random_state(lab, more):
    job = (*SPECIMENS, "workload=resumable", "warmup_steps=0", "steps=8", more)
    restarted = lab(*job, "checkpoint_every=4", "max_restarts=1", "fault=kill", "fault.step=6").passed()
    assert restarted.result["metrics"]["steps_lost"] == 2
    assert losses(restarted) == losses(lab(*job).passed())


def test_sft_resumes_with_its_fused_optimizer(lab):
    job = ("workload=sft", "precision=bf16_mixed", "warmup_steps=0", "steps=6", "workload.learning_rate=0.01")
    straight = lab(*job, "checkpoint_every=3").passed()
    resumed = lab(*job, f"resume_from={straight.path}/checkpoints/step_00000003").passed()
    assert losses(resumed) == pytest.approx(losses(straight)[3:], rel=1e-3)  # attention's backward is not reproducible
    assert not [note for note in resumed.result["notes"] if "not exact" in note]
