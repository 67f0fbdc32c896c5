"""A one-shot all-reduce: each rank reads every rank's shard, and adds them in order of rank.

So all ranks get the same bits, on every run. `main` runs four ranks in the simulator.
"""

import numpy as np

import hopsack as hs

THREADS = 256
MAX_BLOCKS = 64


@hs.kernel
def one_shot(x, out):
    """`x` is a parallel array with one axis, and `out` an ordinary one of the same length."""
    width = 16 // x.dtype.numpy.itemsize
    shards = [x.peer(rank) for rank in range(x.world_size)]
    blocks = hs.world.of(hs.block)
    blocks.sync()  # every rank has started this kernel, so its earlier ones have filled its shard
    whole = len(x) // width * width
    for i in range(hs.grid.rank * width, whole, hs.grid.size * width):
        out.store(i, sum(shard.load(i, width) for shard in shards))
    for i in range(whole + hs.grid.rank, len(x), hs.grid.size):
        out[i] = sum(shard[i] for shard in shards)
    blocks.sync()  # no rank may go on to overwrite its shard while another still reads it


def all_reduce(x, out):
    """The grid depends on the length alone, since every rank must launch as many blocks."""
    one_shot(x, out, grid=min(x.shape[0] // (8 * THREADS) + 1, MAX_BLOCKS), block=THREADS)


def main():
    shards = [np.full(5000, rank + 1, np.float32) for rank in range(4)]
    outs = [np.empty_like(shard) for shard in shards]
    all_reduce(hs.ParallelArray(shards), outs)
    print([float(out[-1]) for out in outs], "should all be 10")


if __name__ == "__main__":
    main()
