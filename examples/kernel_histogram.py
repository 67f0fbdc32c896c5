"""A histogram by hand: each block counts in shared memory, and then adds its counts to the result."""

import numpy as np

import hopsack as hs


@hs.kernel
def histogram(x, low, high, counts):
    """Adds to `counts` how many of `x` fall into each of its equal bins from `low` up to `high`."""
    bins = len(counts)
    own = hs.shared(bins, hs.int32)
    for at in range(hs.block.rank, bins, hs.block.size):
        own[at] = 0
    hs.block.sync()
    for i in range(hs.grid.rank, len(x), hs.grid.size):
        value = x[i]
        if not low <= value < high:
            continue
        own.atomic_add(min(int((value - low) * (bins / (high - low))), bins - 1), 1)
    hs.block.sync()
    for at in range(hs.block.rank, bins, hs.block.size):
        counts.atomic_add(at, own[at])


def main():
    x, counts = np.random.default_rng(0).standard_normal(10_000, np.float32), np.zeros(8, np.int64)
    histogram(x, -2.0, 2.0, counts, grid=4, block=256)
    print(counts)


if __name__ == "__main__":
    main()
