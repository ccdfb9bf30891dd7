import time
from unittest import mock

import torch
import torch.distributed as dist

from ddp_lab.recorder.weights import Weights


def test_a_second_optimizer_does_not_make_the_checksums_look_cheap(monkeypatch):
    """Steps take a second and checksums a tenth. The second optimizer is first seen after step 0 has ended."""
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds
        return 0

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    adapter = mock.Mock(models=list, replicas=lambda step: [mock.Mock()] * (step >= 0))
    weights = Weights(mock.Mock(), mock.Mock(capturing=False), mock.Mock(), [adapter])
    monkeypatch.setattr(weights, "_write", lambda *_: spend(0.1))
    for step in (-1, 0, -1, 1):
        spend(0.9 if step >= 0 else 0)
        weights.take(step, None)
    assert weights.period == 128


def test_like_parameters_of_like_optimizers_are_all_kept():
    optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.ones(8))]) for _ in range(2)]
    weights = Weights(mock.Mock(), mock.Mock(), mock.Mock(), [])
    weights.optimizers.update(dict.fromkeys(optimizers))
    assert list(weights.named()) == ["SGD's parameter 0 [8]", "SGD 2's parameter 0 [8]"]
