import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.vlm.assignment import assign, judge_skew

cases = st.tuples(st.lists(st.integers(1, 37), min_size=20, max_size=30), st.integers(2, 5), st.integers(1, 4))


def test_rank_0_takes_the_largest_and_ties_go_by_index():
    assert assign([5, 2, 17, 2, 17, 3, 17, 2], "skewed", 3, 2, seed=0) == [[4, 6], [1, 3], [7, 5]]


@given(cases)
def test_every_assignment_deals_the_same_rows_once_each(case):
    patches, world_size, per_rank = case
    dealt = [assign(patches, how, world_size, per_rank, seed=3) for how in ("skewed", "random", "balanced")]
    assert all([len(share) for share in shares] == [per_rank] * world_size for shares in dealt)
    (rows,) = {frozenset(itertools.chain(*shares)) for shares in dealt}
    assert len(rows) == world_size * per_rank


@given(cases)
def test_balancing_never_adds_to_the_heaviest_rank(case):
    patches, *sizes = case
    skewed, balanced = (
        max(sum(patches[row] for row in share) for share in assign(patches, how, *sizes, seed=0))
        for how in ("skewed", "balanced")
    )
    assert balanced <= skewed


def test_balancing_finds_what_largest_first_misses():
    patches = [10, 7, 6, 5, 5, 1]
    assert [sum(patches[row] for row in share) for share in assign(patches, "balanced", 2, 3, seed=0)] == [17, 17]


def test_random_follows_the_seed():
    first, again, other = (assign(range(20), "random", 4, 3, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_too_few_rows_are_refused():
    with pytest.raises(InvalidInput, match="needs 4 different rows, and the data gives 3 rows"):
        assign([2, 3, 17], "skewed", 2, 2, seed=0)


@pytest.mark.parametrize(("patches", "holds"), [([[2, 5], [2, 2], [4, 3]], True), ([[5, 5], [2, 2], [2, 5]], False)])
def test_the_skew_must_be_strict(patches, holds):
    assert judge_skew(patches)[0] is holds
