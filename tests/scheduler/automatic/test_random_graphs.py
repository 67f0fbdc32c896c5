"""Random graphs that are hard to cut into kernels all lower at real sizes, and are right at small ones.

HOPSACK_RANDOM_GRAPHS=5000 lowers so many, and runs a fifth as many. A failure prints Python that replays it.
"""

import os

import pytest

from tests.support.random_graphs import RandomGraph

COUNT = int(os.environ.get("HOPSACK_RANDOM_GRAPHS", 45))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_graph_lowers_at_real_sizes(seed):
    assert RandomGraph(seed).lower().kernels


@pytest.mark.parametrize("seed", range(COUNT // 5))
def test_a_small_random_graph_agrees_with_the_reference(device, seed):
    RandomGraph(seed, small=True).check(device)
