import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.recorder.verify import sketch

SHAPES = st.lists(st.integers(1, 7), max_size=4)


def tensor_of(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@given(SHAPES, st.lists(st.floats(0, 1), max_size=4))
def test_the_sketches_of_flat_shards_add_up_to_the_wholes(shape, cuts):
    whole = tensor_of(shape)
    ends = sorted(int(cut * whole.numel()) for cut in (0, *cuts, 1))
    parts = [sketch.of_run(whole.flatten()[start:end], start, shape) for start, end in pairwise(ends)]
    torch.testing.assert_close(sum(parts), sketch.of_tensor(whole)[1])


def test_a_sketch_is_the_same_in_any_blocks_and_strides(monkeypatch):
    whole = tensor_of((9, 5, 3, 3))
    expected = sketch.of_tensor(whole)[1]
    monkeypatch.setattr(sketch, "_MOST_LINES", 4)
    monkeypatch.setattr(sketch, "_MOST_ELEMENTS", 8)
    torch.testing.assert_close(sketch.of_tensor(whole.to(memory_format=torch.channels_last))[1], expected)


@pytest.mark.parametrize(
    "tensor", [tensor_of((300, 200)), torch.ones(64, 64), torch.eye(50), torch.ones(1000), torch.tensor(3.0)]
)
def test_a_sketch_estimates_the_norm(tensor):
    estimate = math.sqrt(sketch.of_tensor(tensor)[1].square().mean())
    assert estimate == pytest.approx(tensor.norm().item(), rel=0.4)


def test_a_transposed_tensor_has_another_sketch():
    whole = tensor_of((20, 20))
    assert (sketch.of_tensor(whole)[1] - sketch.of_tensor(whole.T)[1]).square().mean().sqrt() > whole.norm()
