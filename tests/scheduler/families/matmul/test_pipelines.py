"""Rings, tiles and splits at the sizes where they run short or come out odd."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.matmuls import check, operands, product


@pytest.mark.parametrize("specialized", [False, True])
@pytest.mark.parametrize("stages", range(1, 9))
def test_one_to_eight_stages(stages, specialized, device):
    pins = {"tile": (64, 64, 64), "split_k": 1, "persistent": stages % 2 == specialized}
    check(product, operands(136, 136, 328), device, stages=stages, warp_specialized=specialized, **pins)


@pytest.mark.parametrize("stages", [1, 3, 6])
def test_k_of_one_tile(stages, device):
    check(product, operands(264, 200, 64), device, tile=(128, 64, 64), stages=stages, split_k=1)


@pytest.mark.parametrize("through", ["cluster", "workspace"])
@pytest.mark.parametrize(("k", "ways"), [(512, 8), (136, 5)])
def test_splits_of_k_that_are_short_or_empty(k, ways, through, device):
    check(product, operands(72, 136, k), device, tile=(64, 64, 64), split_k=ways, split_k_through=through)


@pytest.mark.parametrize("through", ["cluster", "workspace"])
def test_a_split_that_does_not_divide_the_tile_and_is_multicast(through, device):
    pins = {
        "tile": (128, 224, 64),
        "swap": False,
        "stages": 5 if through == "cluster" else 4,
        "cluster": (2, 1),
    }
    check(product, operands(264, 232, 392), device, split_k=3, split_k_through=through, **pins)


def test_a_persistent_cluster_splits_k(device):
    check(
        product,
        operands(136, 200, 264),
        device,
        tile=(64, 64, 64),
        split_k=2,
        split_k_through="cluster",
        persistent=True,
    )


@pytest.mark.parametrize(("cluster", "batch"), [((2, 1), ()), ((1, 2), (3,)), ((2, 2), ())])
def test_odd_tile_counts_in_a_cluster(cluster, batch, device):
    check(
        product,
        operands(64 * 11, 16 * 11, 64, batch=batch),
        device,
        tile=(64, 16, 64),
        cluster=cluster,
        split_k=1,
    )


@pytest.mark.parametrize("tile", [(192, 192, 64), (128, 104, 64), (256, 144, 32), (64, 24, 128)], ids=str)
def test_tiles_that_are_no_power_of_two(tile, device):
    check(product, operands(392, 232, 136, "NN"), device, tile=tile, split_k=1)


@pytest.mark.gpu
def test_a_large_ragged_product_in_nn_order():
    check(product, operands(1752, 4720, 584, "NN"), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["cluster", "workspace"])
def test_a_split_sum_repeats_bit_for_bit(through):
    a, b = (np.random.default_rng(0).standard_normal((128, 8192)).astype(np.float16) for _ in range(2))
    program = hs.jit(product, schedule=hs.MatmulParams(split_k=8, split_k_through=through), device="cuda")
    assert len({program(a, b.T).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("cluster", [(3, 1), (1, 3), (4, 2), (2, 4)])
def test_large_clusters_share_their_loads(cluster, device):
    check(product, operands(400, 200, 200), device, tile=(192, 96, 64), cluster=cluster, split_k=1)
