import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from ddp_lab.core.step import Step
from ddp_lab.training.hooks import AllHooks, Hooks
from ddp_lab.training.metrics.lines import Lines


class Adding(Hooks):
    def step_end(self, step, metrics):
        metrics["saw_loss"] = "loss" in metrics


def make(ahead):
    written = []
    ctx = SimpleNamespace(device=torch.device("cpu"), files=SimpleNamespace(add_step=written.append))
    return Lines(ctx, AllHooks([Adding()]), ahead=ahead), written


def test_ahead_the_host_does_not_wait_for_a_step_and_its_line_survives_an_error_in_the_next():
    (lines, written), finished = make(ahead=True), threading.Event()
    with pytest.raises(ValueError, match="next step"), closing(lines):
        lines.end_step(Step(0, 0), {"step": 0}, lambda: {"loss": 1.0 * finished.wait(30)})
        assert not written
        finished.set()
        raise ValueError("in the next step")
    assert written == [{"step": 0, "saw_loss": False, "loss": 1.0}]


def test_the_host_stays_within_one_step_and_gets_the_devices_error():
    lines, _ = make(ahead=True)
    with closing(lines):
        lines.end_step(Step(0, 0), {}, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lines.end_step(Step(1, 1), {}, dict)


def test_otherwise_listeners_see_the_whole_line():
    lines, written = make(ahead=False)
    lines.end_step(Step(0, 0), {"step": 0}, lambda: {"loss": 1.0})
    assert written == [{"step": 0, "loss": 1.0, "saw_loss": True}]
