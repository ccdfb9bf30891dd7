import pytest
import torch
from torch.optim import lr_scheduler as schedules

from ddp_lab.recorder.verify.schedule import turns_of


def in_sequence(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.1, 0.5, total_iters=5), schedules.StepLR(optimizer, 10)]
    return [*parts, schedules.SequentialLR(optimizer, parts, [8])]


@pytest.mark.parametrize(
    ("make", "turns"),
    [
        (lambda optimizer: [schedules.StepLR(optimizer, 30)], [30, 31, 60, 61]),
        (lambda optimizer: [schedules.LambdaLR(optimizer, lambda _: 1)], []),
        (lambda optimizer: [schedules.ReduceLROnPlateau(optimizer)], None),
        (in_sequence, [6, 8, 9, 18]),
    ],
)
@pytest.mark.parametrize("make_rate", [float, torch.tensor])
def test_a_copy_runs_ahead_and_the_schedule_stays(make, turns, make_rate):
    optimizer = torch.optim.SGD([torch.zeros(1)], make_rate(0.5))
    schedulers = make(optimizer)
    before = repr([optimizer.param_groups, *map(vars, schedulers)])
    assert turns_of(schedulers, optimizer, 0) == turns
    assert repr([optimizer.param_groups, *map(vars, schedulers)]) == before
