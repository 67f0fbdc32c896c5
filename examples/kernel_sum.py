"""A sum in one launch: blocks leave their totals in memory, the grid synchronises, and one block adds them.

`hs.grid.sum` does the same in one call.
"""

import numpy as np

import hopsack as hs


def strided_sum(x, group):
    total = 0
    for i in range(group.rank, len(x), group.size):
        total += x[i]
    return hs.block.sum(total)


@hs.kernel
def total(x, partials, out):
    """`partials` has an element for each block, and `out` has no axis."""
    partial = strided_sum(x, hs.grid)
    if hs.block.rank == 0:
        partials[hs.block.index] = partial
    hs.grid.sync()
    if hs.block.index == 0:
        whole = strided_sum(partials, hs.block)
        if hs.block.rank == 0:
            out[()] = whole


def main():
    x, out = np.arange(100_000, dtype=np.float64), np.zeros((), np.float64)
    total(x, np.empty(8, np.float64), out, grid=8, block=256)
    print(out, "should be", x.sum())


if __name__ == "__main__":
    main()
