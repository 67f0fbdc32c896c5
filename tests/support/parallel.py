"""Kernels for several ranks, which the simulator's tests and those on a GPU share.

Each but `collectives` leaves in `out` the sum over the ranks of `x`, by way of the parallel array `buffer`.
All three arrays have one axis, whose length is a multiple of 8 times the world size.
"""

import numpy as np

import hopsack as hs


def pulled(buffer, x, out, group):
    """Within a group, each thread reads on every rank what another thread wrote there."""
    group = {"block": hs.block, "cluster": hs.cluster, "grid": hs.grid}[group]
    ranks, first = hs.world.of(group), hs.grid.rank - group.rank
    mirror = first + group.size - 1 - group.rank
    for i in range(mirror, len(x), hs.grid.size):
        buffer[i] = x[i]
    ranks.sync()
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        total = 0
        for step in range(ranks.size):
            total += buffer.peer((ranks.rank + step) % ranks.size)[i]
        out[i] = total
    ranks.sync()
    for i in range(mirror, len(x), hs.grid.size):
        buffer[i] = 0


def ring(buffer, x, out):
    """Running sums go round the ranks. A flag says that a buffer is free, and another that it is full."""
    blocks, free, full = hs.world.of(hs.block), 2 * hs.block.index, 2 * hs.block.index + 1
    before, after = (blocks.rank - 1) % blocks.size, (blocks.rank + 1) % blocks.size
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        out[i] = x[i]
    for _ in range(blocks.size - 1):
        blocks.signal(before, flag=free)
        blocks.wait(after, flag=free)
        for i in range(hs.grid.rank, len(x), hs.grid.size):
            buffer.peer(after)[i] = out[i]
        blocks.signal(after, flag=full)
        blocks.wait(before, flag=full)
        for i in range(hs.grid.rank, len(x), hs.grid.size):
            out[i] = x[i] + buffer[i]


def pushed_by_atomics(buffer, x, out):
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        buffer[i] = 0
    hs.world.sync()
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        buffer.atomic_add(i, x[i])
        for step in range(1, buffer.world_size):
            buffer.peer((buffer.rank + step) % buffer.world_size).atomic_add(i, x[i])
    hs.world.sync()
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        out[i] = buffer[i]


def two_shot(buffer, x, out):
    """Each rank sums its share of the elements, and stores those sums to all."""
    share = len(x) // buffer.world_size
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        buffer[i] = x[i]
    hs.world.sync()
    for i in range(buffer.rank * share + hs.grid.rank * 8, (buffer.rank + 1) * share, hs.grid.size * 8):
        buffer.multicast.store(i, buffer.multicast.sum(i, 8))
    hs.world.sync()
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        out[i] = buffer[i]


def gathered_by_the_first(buffer, x, out):
    """Rank 0 waits for the others, sums, and signals back. Only its wait precedes its multicast loads."""
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        buffer[i] = x[i]
    if hs.world.rank == 0:
        for rank in range(1, hs.world.size):
            hs.world.wait(rank)
        for i in range(hs.grid.rank, len(x), hs.grid.size):
            out[i] = buffer.multicast.sum(i)
            buffer.multicast[i] = out[i]
        for rank in range(1, hs.world.size):
            hs.world.signal(rank, flag=1)
    else:
        hs.world.signal(0)
        hs.world.wait(0, flag=1)
        for i in range(hs.grid.rank, len(x), hs.grid.size):
            out[i] = buffer[i]


SUMS = {
    "blocks": (pulled, ("block",), 1),
    "clusters": (pulled, ("cluster",), 2),
    "grids": (pulled, ("grid",), 1),
    "ring": (ring, (), 1),
    "atomics": (pushed_by_atomics, (), 1),
    "two shots": (two_shot, (), 1),
    "gathered": (gathered_by_the_first, (), 1),
}
"""By name: a function, its further arguments, and the size of its clusters."""


def collectives(buffer, x, out):
    """`x` has an element for each thread, and `out` a row of four. `buffer` only lends its signal pads."""
    i, blocks = hs.grid.rank, hs.world.of(hs.block)
    last = hs.world.broadcast(x[i], hs.world.size - 1)
    out.store((i, 0), [hs.world.sum(x[i]), hs.world.max(x[i]), blocks.sum(x[i]), last])


def expected_collectives(xs, block):
    """What `collectives` gives every rank, where `xs` has a row for each."""
    of_blocks = xs.reshape(len(xs), -1, block).sum((0, 2)).repeat(block)
    return np.stack(np.broadcast_arrays(xs.sum(), xs.max(), of_blocks, xs[-1, 0]), 1).astype(xs.dtype)


def integers(ranks, shape, dtype=np.float32, seed=0):
    """An array for each rank, of numbers whose sums are exact in any order."""
    random = np.random.default_rng(seed)
    return [random.integers(-9, 10, shape).astype(dtype) for _ in range(ranks)]


def like(arrays):
    return [np.zeros_like(array) for array in arrays]


def simulate_sum(name, ranks, *, multicast=None, debug=False, block=40):
    """Runs one of `SUMS` in the simulator, and checks its results. Returns what it lowers to."""
    function, constants, cluster = SUMS[name]
    xs = integers(ranks, 8 * ranks * (block // 3))
    kernel, outs = hs.kernel(function, debug=debug), like(xs)
    arguments = hs.ParallelArray(like(xs), multicast=multicast), xs, outs, *constants
    shape = {"grid": 2 * cluster, "block": block, "cluster": cluster}
    kernel(*arguments, **shape)
    np.testing.assert_array_equal(outs, [sum(xs)] * ranks)
    return kernel.lower(*arguments, **shape)
