from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from ddp_lab.core.errors import InvalidInput
from ddp_lab.training.checkpoint.state import TrainingState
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


def test_a_resume_takes_from_the_scheduler_only_what_that_sets():
    def state(dampening):
        module = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([{"params": module.parameters(), "d": 1e-6}], lr=1, dampening=dampening)
        schedule, scaler = Schedule(optimizer, StepLR(optimizer, 1, 0.5)), torch.amp.GradScaler(enabled=False)
        strategy = SimpleNamespace(ctx=CTX, schedule=schedule, scaler=scaler, parameter_groups=[])
        strategy.state_dict = lambda: {"optimizer": optimizer.state_dict()}
        return TrainingState(strategy)

    earlier = state(0)
    earlier.schedule.fast_forward(2)
    earlier.optimizer.param_groups[0].update(d=0.3, weight_decay=0.1)
    assert state(0.5)._own_settings(earlier.shared(), 2) == [{"lr": 0.25, "initial_lr": 1, "dampening": 0.5}]
