import threading
from unittest import mock

import torch

from ddp_lab.recorder.waits import Waits


def waits_on(gpu, cpu_wait_ms=float):
    waits = Waits(mock.Mock(gpu=gpu, capturing=False), cpu_wait_ms)
    waits.is_on = True
    return waits


def measured_steps(waits, steps):
    for step in range(steps):
        waits.step_begins(step)
        for _ in range(400):
            waits.end(waits.begin())
        if waits.take() is not None:
            yield step


def test_a_gpu_measures_its_first_steps_and_then_a_few():
    stand_in = torch.device("meta")  # which has no events
    assert list(measured_steps(waits_on(stand_in), 40)) == [0, 1, 2, 16, 32]
    assert list(measured_steps(waits_on(None), 20)) == list(range(20))


def test_a_wait_for_a_core_counts_only_within_a_wait_for_ranks():
    waits = waits_on(None, iter([10, 13, 50, 54]).__next__)
    waits.step_begins(0)
    for _ in range(2):
        waits.end(waits.begin())
    assert waits.cpu_wait_ms == 7


def test_a_wait_inside_another_or_on_a_background_thread_does_not_count():
    waits = waits_on(None)
    waits.step_begins(0)
    outer = waits.begin()
    waits.end(waits.begin())
    waits.end(outer)
    (thread := threading.Thread(target=lambda: waits.end(waits.begin()))).start()
    thread.join()
    assert [began for began, _ in waits.take()] == [outer]
