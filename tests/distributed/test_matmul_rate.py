import pytest
import torch

from ddp_lab.distributed import matmul_rate


def test_the_rate_is_the_arithmetic_over_the_best_time(monkeypatch):
    # A device that needs a millisecond for 2e9 operations.
    monkeypatch.setattr(matmul_rate, "_burst_ms", lambda left, right, out, products: products * len(out) ** 3 / 1e9)
    assert matmul_rate.matmul_tflops(torch.device("cpu"), torch.float32, 0.01) == pytest.approx(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_measuring_draws_no_random_number(dtype):
    state = torch.get_rng_state()
    assert 0 < matmul_rate.matmul_tflops(torch.device("cpu"), dtype, 0.01) < 100
    assert torch.equal(state, torch.get_rng_state())
