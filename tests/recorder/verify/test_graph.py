import pytest
import torch
from torch.nn import functional

from ddp_lab.recorder.verify.graph import constants_of


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x: x.sum() / 4 / 2.0, [8]),
        (lambda x: functional.mse_loss(x, torch.zeros(3), reduction="sum") / 4, [4]),
        (lambda x: (x.mean() + x.square().sum()) / 4 + x.abs().sum(), [4]),
        (lambda x: x.mean() / 4, []),
        (lambda x: x.sum() / torch.tensor(3) / 4, []),
        (lambda x: x.sum() / torch.tensor(3.0, dtype=torch.float16), []),
        (lambda x: x.sum() / torch.tensor(3.0, dtype=torch.float64), []),
    ],
)
def test_only_a_sum_that_is_divided_by_plain_numbers_has_a_constant(loss, expected):
    assert constants_of([loss(torch.ones(3, requires_grad=True))]) == expected
