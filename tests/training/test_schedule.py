from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from ddp_lab.errors import InvalidInput
from ddp_lab.training.schedule import Schedule

CTX = SimpleNamespace(job=SimpleNamespace(workload=SimpleNamespace(name="mine")))


def sgd():
    return torch.optim.SGD([torch.zeros(1)], lr=1)


def test_each_form_that_build_optimizer_may_return():
    scheduler = StepLR(optimizer := sgd(), 1)
    assert Schedule.of(scheduler, CTX) == Schedule.of((optimizer, scheduler), CTX) == Schedule(optimizer, scheduler)
    assert Schedule.of(optimizer, CTX) == Schedule.of((optimizer, None), CTX) == Schedule(optimizer, None)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda optimizer: None, "workload=mine returned NoneType"),
        (lambda optimizer: (StepLR(optimizer, 1), optimizer), "returned StepLR, SGD"),
        (lambda optimizer: (optimizer, StepLR(sgd(), 1)), "of another optimizer"),
        (lambda optimizer: (optimizer, ReduceLROnPlateau(optimizer)), "no validation loss"),
    ],
)
def test_anything_else_is_refused(build, words):
    with pytest.raises(InvalidInput, match=words):
        Schedule.of(build(sgd()), CTX)
