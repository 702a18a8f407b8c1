import pytest

from launcher.pretrain.distributed.link_test import neighbouring_nodes


@pytest.mark.parametrize(
    ("nodes", "offset", "groups"),
    [(4, 0, [[0, 1], [2, 3]]), (4, 1, [[1, 2], [3, 0]]), (3, 0, [[0, 1, 2]]), (5, 1, [[1, 2], [3, 4, 0]])],
)
def test_every_node_is_in_one_group_of_neighbours(nodes, offset, groups):
    assert neighbouring_nodes(nodes, offset) == groups
