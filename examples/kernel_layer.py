"""A small linear layer and its gradients as hand-written kernels, with one thread for each sample.

Samples lie along the last axis, so that a warp's accesses are coalesced.
"""

import numpy as np

import hopsack as hs

BLOCK = 256


def staged(w):
    """A copy of a matrix in shared memory, whose size is known only at launch."""
    copy = hs.shared(w.shape, w.dtype)
    for at in range(hs.block.rank, w.size, hs.block.size):
        row, column = divmod(at, w.shape[1])
        copy[row, column] = w[row, column]
    hs.block.sync()
    return copy


@hs.kernel
def forward(x, w, bias, y):
    weights, n = staged(w), hs.grid.rank
    if n >= x.shape[1]:
        return
    for o in range(len(w)):
        total = bias[o]
        for i in range(len(x)):
            total += weights[o, i] * x[i, n]
        y[o, n] = total


def add_over_block(array, index, value):
    total = hs.block.sum(value)
    if hs.block.rank == 0:
        array.atomic_add(index, total)


def store_input_gradient(x, w, weights, dy, dx, n):
    for i in range(len(x)):
        total = 0.0
        for o in range(len(w)):
            total += weights[o, i] * dy[o, n]
        dx[i, n] = total


@hs.kernel
def backward(x, w, dy, dx, dw, dbias):
    """Adds to `dw` and `dbias`. Threads past the last sample stay, as the sums need the whole block."""
    weights, n = staged(w), hs.grid.rank
    is_sample = n < x.shape[1]
    for o in range(len(w)):
        gradient = dy[o, n] if is_sample else 0
        add_over_block(dbias, o, gradient)
        for i in range(len(x)):
            add_over_block(dw, (o, i), gradient * x[i, n] if is_sample else 0)
    if is_sample:
        store_input_gradient(x, w, weights, dy, dx, n)


def main():
    random, samples = np.random.default_rng(0), 600
    x, w, bias, dy = (random.standard_normal(s, np.float32) for s in ((5, samples), (3, 5), 3, (3, samples)))
    y, dx, dw, dbias = (np.zeros_like(like) for like in (dy, x, w, bias))
    forward(x, w, bias, y, grid=-(-samples // BLOCK), block=BLOCK)
    backward(x, w, dy, dx, dw, dbias, grid=-(-samples // BLOCK), block=BLOCK)
    print("largest error of y: ", abs(y - (w @ x + bias[:, None])).max())
    print("largest error of dw:", abs(dw - dy @ x.T).max())


if __name__ == "__main__":
    main()
