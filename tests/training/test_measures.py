import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.training.checks.gradient import once_a_tensor, projection_error, worst_error
from ddp_lab.training.strategies.bucket_log import split_overlap

moments = st.integers(0, 40)


@given(st.lists(st.tuples(moments, moments).map(sorted), max_size=6), moments)
def test_overlap_counts_each_moment_once(spans, backward_end):
    busy = {moment for begin, end in spans for moment in range(begin, end)}
    before = sum(moment < backward_end for moment in busy)
    assert split_overlap(map(tuple, spans), backward_end) == (before, len(busy) - before)


def test_an_error_in_a_small_parameter_is_not_drowned_by_a_large_one():
    expected = {"large": torch.ones(100_000), "small": torch.ones(2)}
    error, name = worst_error({**expected, "small": torch.zeros(2)}, expected, dict.fromkeys(expected, 0.0))
    assert (error, name) == (1.0, "small")


def test_rounding_noise_in_a_vanishing_gradient_is_no_error():
    expected = {"weight": torch.ones(100), "bias": torch.full((10,), 1e-9)}
    assert worst_error({**expected, "bias": -expected["bias"]}, expected, dict.fromkeys(expected, 0.0))[0] < 1e-5


def test_nan_is_the_worst_error():
    assert worst_error({"a": torch.tensor([math.nan])}, {"a": torch.ones(1)}, {"a": 0.0})[0] == math.inf


@pytest.mark.parametrize(("reduced", "error"), [([3.0, 0.0], 0.0), ([6.0, 0.0], 0.5), ([0.0, 0.0], math.inf)])
def test_only_a_true_projection_passes(reduced, error):
    assert projection_error({"a": torch.tensor(reduced)}, {"a": torch.tensor([3.0, 4.0])}) == error


def test_a_repeated_batch_is_copied_once_unless_it_has_changed():
    clone, batch = once_a_tensor(torch.clone), torch.zeros(2)
    first = clone(batch)
    assert clone(batch) is first is not batch
    batch += 1
    assert (first.tolist(), clone(batch).tolist()) == ([0, 0], [1, 1])
