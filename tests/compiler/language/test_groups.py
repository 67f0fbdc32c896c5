"""Warps, blocks, clusters and grids have one interface, at any block size."""

from collections import namedtuple

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch

GRID, CLUSTER = 6, 3


def groups_of(name, block):
    threads = np.arange(GRID * block)
    first = {
        "warp": threads - threads % block % 32,
        "block": threads // block,
        "cluster": threads // (block * CLUSTER),
        "grid": threads * 0,
    }[name]
    return [threads[first == number] for number in np.unique(first)]


def compose(f, g):
    """Of the maps x -> a x + b, which do not commute."""
    return f[0] * g[0] % 1009, (g[0] * f[1] + g[1]) % 1009


def running(pairs):
    found = [pairs[0]]
    for pair in pairs[1:]:
        found.append(compose(found[-1], pair))
    return np.array(found)


@pytest.mark.parametrize("block", [1, 45, 96])
@pytest.mark.parametrize("name", ["warp", "block", "cluster", "grid"])
def test_reductions_and_broadcasts(device, name, block):
    def collect(x, y):
        group, i = getattr(hs, name), hs.grid.rank
        for trip in range(2):  # so that scratch is used again
            value = x[i] + trip
            y.store((i, 0), [group.rank, group.size, group.sum(value), group.max(value)])
            y[i, 4] = group.reduce((value, i), compose)[1]
            y[i, 5] = group.broadcast(value, group.size - 1)

    x = np.random.default_rng(0).integers(1, 500, GRID * block, np.int32)
    y = np.zeros((len(x), 6), np.int32)
    launch(collect, device, x, y, grid=GRID, block=block, cluster=CLUSTER if name == "cluster" else 1)
    for threads in groups_of(name, block):
        values = x[threads] + 1
        folded = running(list(zip(values, threads, strict=True)))[-1, 1]
        same = [len(threads), values.sum(), values.max(), folded, values[-1]]
        np.testing.assert_array_equal(y[threads], [[rank, *same] for rank in range(len(threads))])


@pytest.mark.parametrize("name, block", [("warp", 45), ("block", 7), ("block", 100), ("block", 1024)])
def test_scans(device, name, block):
    def scan(x, y):
        group, i = getattr(hs, name), hs.grid.rank
        y[i, 0] = group.scan(x[i])
        y[i, 1] = group.scan(x[i] > 250, initial=10)
        y[i, 2] = group.scan((x[i], i), compose)[1]

    x = np.random.default_rng(0).integers(1, 500, GRID * block, np.int32)
    y = np.zeros((len(x), 3), np.int32)
    launch(scan, device, x, y, grid=GRID, block=block)
    for threads in groups_of(name, block):
        values, big = x[threads], x[threads] > 250
        composed = running(list(zip(values, threads, strict=True)))[:, 1]
        np.testing.assert_array_equal(y[threads].T, [values.cumsum(), 10 + big.cumsum() - big, composed])


def test_a_grid_with_more_blocks_than_threads_in_each(device):
    def smallest(x, y):
        y[hs.grid.rank] = hs.grid.min(x[hs.grid.rank]) + hs.grid.sum(1)

    x, y = np.arange(69.0, 0, -1), np.zeros(69)
    launch(smallest, device, x, y, grid=23, block=3)
    np.testing.assert_array_equal(y, 70)


@pytest.mark.parametrize("block", [40, 64])
def test_vectors_of_narrow_floats_are_summed_in_float32(device, block):
    def total(x, y):
        y.store((hs.block.rank, 0), hs.block.sum(x.load((hs.block.rank, 0), 2)))

    x, y = np.tile(np.float16([2047, 0.5]), (block, 1)), np.zeros((block, 2), np.float32)
    launch(total, device, x, y, block=block)
    np.testing.assert_array_equal(y, [[2047 * block, block / 2]] * block)


def test_a_named_tuple_keeps_its_fields(device):
    candidate = namedtuple("Candidate", "value at")

    def argmax(x, y):
        i = hs.block.rank
        y[i] = hs.block.reduce(candidate(x[i], i), lambda a, b: a if a.value >= b.value else b).at

    launch(argmax, device, np.float32([1, 7, 3]), y := np.zeros(3), block=3)
    assert y.tolist() == [1, 1, 1]


def test_shuffles_and_votes(device):
    def vote(y):
        i, warp = hs.block.rank, hs.warp
        votes = [warp.ballot(i % 3 == 0), warp.any(i == 35), warp.all(i > 3)]
        y.store((i, 0), [warp.shuffle(i, warp.rank ^ 1), warp.index, *votes])

    y, i = np.zeros((40, 5), np.int64), np.arange(40)
    launch(vote, device, y, block=40)
    ballots = np.where(i < 32, sum(1 << n for n in range(0, 32, 3)), 0b10010010)
    np.testing.assert_array_equal(y.T, [i ^ 1, i // 32, ballots, i >= 32, i >= 32])


def test_a_peers_shared_memory(device):
    def rotate(y):
        own, arrivals, i = hs.shared(len(y[0]), hs.int32), hs.shared((), hs.int32), hs.block.rank
        own[i] = hs.grid.rank
        if i == 0:
            arrivals[()] = 0
        hs.cluster.sync()
        found = hs.cluster.peer(own, (hs.block.index + 1) % 2)[i]
        hs.cluster.peer(arrivals, 0).atomic_add((), 1)
        hs.cluster.sync()
        y[hs.block.index, i] = found + 1000 * arrivals[()] + 100_000 * hs.cluster.index

    y = np.zeros((4, 10), np.int32)
    launch(rotate, device, y, grid=4, block=10, cluster=2)
    rest = np.array([[20_000], [0], [120_000], [100_000]])
    np.testing.assert_array_equal(y, np.arange(40).reshape(4, 10)[[1, 0, 3, 2]] + rest)


def test_a_grid_that_cannot_be_resident_is_refused(device):
    def meet(y):
        hs.grid.sync()
        y.atomic_add(0, 1)

    y = np.zeros(1, np.int32)
    with pytest.raises(hs.LaunchError, match=r"all 1,000 blocks must be resident at once; only \d+ fit"):
        launch(meet, device, y, grid=1000, block=1024)
    assert y[0] == 0
