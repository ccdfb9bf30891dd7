import pytest

from ddp_lab.training.context import ranks_by_node


@pytest.mark.parametrize(
    ("places", "nodes"),
    [
        ("a0 a1 b0 b1", [[0, 1], [2, 3]]),
        ("a0 b0 a1 b1", [[0, 2], [1, 3]]),
        ("a0 a1 a2 b0", [[0, 1, 2], [3]]),
        ("a0 a1 a0 a1", [[0, 1], [2, 3]]),
    ],
)
def test_ranks_by_node(places, nodes):
    assert ranks_by_node([(host, int(local_rank)) for host, local_rank in places.split()]) == nodes
