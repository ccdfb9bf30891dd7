import functools

import pytest
from sft_options import ALL, OPTIONS, PLAIN, assert_same_arithmetic, split

from harness import Lab

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("runs"), device="cuda")


@pytest.fixture(scope="module")
def plain(lab):
    return functools.cache(lambda precision: lab(*PLAIN, *split(1), f"precision={precision}").passed())


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_gives_the_plain_steps_loss_and_gradients(lab, plain, option, world_size):
    run = lab(*PLAIN, *split(world_size), *OPTIONS[option], "precision=bf16_mixed").passed()
    assert_same_arithmetic(run, plain("bf16_mixed"))
    assert not run.result["notes"]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16_mixed"])
def test_all_options_compiled_give_the_same_with_one_compilation_and_no_waiting(lab, plain, precision, world_size):
    overrides = (f"precision={precision}", "compile=true", "workload.forbid_waiting=true", "verify=true")
    run = lab(*PLAIN, *split(world_size), *ALL, *overrides).passed()
    assert_same_arithmetic(run, plain(precision))
    assert ["compile_ms" in step for step in run.steps()] == [True, False, False, False]
    assert run.check("gradient_matches")["passed"] and not run.result["notes"]


def test_loss_scaling_and_accumulation_need_no_waiting(lab, plain):
    overrides = ("precision=fp16_mixed", "workload.batch_size=2", "grad_accum=2", "workload.forbid_waiting=true")
    assert_same_arithmetic(lab(*PLAIN, *ALL, *overrides).passed(), plain("fp16_mixed"))


def test_waiting_would_be_noticed(lab):
    run = lab(*PLAIN, *split(1), "precision=fp16_mixed", "workload.forbid_waiting=true")
    assert "synchronizing CUDA operation" in run.result["findings"][0]["message"]


def test_packed_attention_in_16_bits_runs_the_variable_length_kernel(lab):
    run = lab(*PLAIN, *split(1), *ALL, "precision=bf16", "profile=torch", "max_grad_norm=1").passed()
    trace = (run.path / "traces" / "trace_rank0.json").read_text()
    assert "aten::_flash_attention_forward" in trace and "scaled_dot_product" not in trace
    assert 0 < run.result["metrics"]["matmul_percent"] < 100
