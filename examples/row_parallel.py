"""A row-parallel layer: each rank holds some of the columns of x and w, and so computes a partial product.

A scheduled matmul writes that straight into symmetric memory. One kernel then adds the ranks' products to
the residual, and applies RMSNorm. `main` runs four ranks in the simulator.
"""

import numpy as np

import hopsack as hs

THREADS = 256
MAX_BLOCKS = 128
WIDTH = 8
"""The elements of one load, of which the hidden size must be a multiple."""


def product(x, w):
    return x @ w.T


@hs.kernel
def reduce_and_norm(partial, residual, gain, y, epsilon):
    """Adds the sum of `partial` over the ranks to `residual`, in place, and writes its norm to `y`."""
    rows, hidden = residual.shape
    blocks = hs.world.of(hs.block)
    blocks.sync()  # every rank's product is whole
    for row in range(hs.block.index, rows, hs.block.count):
        squares = 0.0
        for i in range(hs.block.rank * WIDTH, hidden, hs.block.size * WIDTH):
            total = partial.multicast.sum((row, i), WIDTH) + residual.load((row, i), WIDTH)
            residual.store((row, i), total)
            squares += hs.sum(total.astype(residual.dtype).astype(hs.float32) ** 2)
        scale = hs.rsqrt(hs.block.sum(squares) / hidden + epsilon)
        for i in range(hs.block.rank * WIDTH, hidden, hs.block.size * WIDTH):
            y.store((row, i), residual.load((row, i), WIDTH) * scale * gain.load(i, WIDTH))
    blocks.sync()  # no rank's next product may start while another still reads this one


def finish(partial, residual, gain, y, epsilon=1e-6):
    rows, hidden = partial.shape
    if hidden % WIDTH:
        raise ValueError(f"The hidden size is {hidden}; expected a multiple of {WIDTH}.")
    reduce_and_norm(partial, residual, gain, y, epsilon, grid=min(rows, MAX_BLOCKS), block=THREADS)


on_gpu, in_simulator = hs.jit(product), hs.jit(product, device="sim")


def layer(x, w, partial, residual, gain, y):
    """One rank's work on its GPU. `partial` is a parallel array with the shape of `residual` and `y`."""
    on_gpu(x, w, out=partial.shard)
    finish(partial, residual, gain, y)


def simulated_layer(xs, ws, partial, residuals, gain, ys):
    """The same for all the ranks at once, with a list in place of each array but `gain`."""
    for x, w, shard in zip(xs, ws, partial.shard, strict=True):
        in_simulator(x, w, out=shard)
    finish(partial, residuals, gain, ys)


def main():
    random, ranks = np.random.default_rng(0), 4
    x, w, residual = (
        random.standard_normal(shape).astype(np.float16) for shape in [(4, 256), (64, 256), (4, 64)]
    )
    partial = hs.ParallelArray([np.empty_like(residual) for _ in range(ranks)])
    residuals, ys = ([residual.copy() for _ in range(ranks)] for _ in range(2))
    simulated_layer(np.hsplit(x, ranks), np.hsplit(w, ranks), partial, residuals, np.ones(64, np.float16), ys)
    total = x.astype(np.float64) @ w.T + residual
    print("The greatest error is", np.abs(ys[0] - total / np.sqrt(np.mean(total**2, 1, keepdims=True))).max())


if __name__ == "__main__":
    main()
