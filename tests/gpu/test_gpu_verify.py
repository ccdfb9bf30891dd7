import pytest

from harness import FIXTURES, Lab

pytestmark = pytest.mark.gpu


@pytest.fixture
def verify(tmp_path):
    lab, script = Lab(tmp_path, device="cuda"), FIXTURES / "verify" / "plain.py"
    return lambda words: lab("verify", "steps=3", "hang_timeout_s=120", "--", script, "cuda", *words.split())


def test_a_healthy_script_with_loss_scaling_passes(verify):
    assert verify("fp16").passed().check("matches_reference")["passed"]


def test_a_wrong_gradient_is_found_in_bf16(verify):
    run = verify("divided_twice faulty bf16")
    assert (run.code, *run.first_finding("cause", "pattern")) == (1, "gradient", "scaled_by_world_size")
