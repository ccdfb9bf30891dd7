import pytest

from harness import SPECIMENS, Lab

pytestmark = pytest.mark.gpu
SFT = ("workload=sft", "steps=4", "warmup_steps=0", "grad_accum=2", "max_grad_norm=0.5", "workload.learning_rate=1e-3")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, device="cuda")


def losses(outcome):
    return [step["loss"] for step in outcome.steps()]


@pytest.mark.parametrize(
    "strategy",
    ["fsdp", "fsdp strategy.cpu_offload=true", "hsdp world_size=4", "deepspeed", "deepspeed strategy.stage=3"],
)
def test_it_has_ddps_losses_and_resumes(lab, strategy):
    keys = f"strategy={strategy}".split()
    run = lab(*SFT, *keys, "checkpoint_every=2").passed()
    assert losses(run) == pytest.approx(losses(lab(*SFT, *[key for key in keys if "world" in key]).passed()), rel=1e-4)
    assert run.check("gradient_matches")["passed"] and run.result["backend"] == "nccl"
    resumed = lab(*SFT, *keys, f"resume_from={run.path}/checkpoints/step_00000002").passed()
    assert losses(resumed) == pytest.approx(losses(run)[2:], rel=1e-6)


@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp precision=bf16_mixed workload.padding=packed compile=true",
        "fsdp precision=bf16_mixed workload.padding=packed compile=true activation_checkpointing=true",
        "fsdp precision=fp16_mixed",
        "fsdp backend=gloo",
        "deepspeed strategy.stage=1 precision=fp16_mixed steps=12",
        "deepspeed strategy.stage=3 precision=bf16_mixed workload.padding=packed",
    ],
)
def test_the_gradient_is_right(lab, strategy):
    run = lab(*SFT, *f"strategy={strategy}".split()).passed()
    assert run.check("gradient_matches")["passed"] and not any("cannot take" in note for note in run.result["notes"])


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_a_wrong_gradient_fails(lab, strategy):
    keys = ("workload=sharded_mlp", "workload.flaw=heavier_rank", "precision=bf16_mixed", "steps=2")
    assert lab(*SPECIMENS, *keys, f"strategy={strategy}").check("gradient_matches")["passed"] is False
