"""A batched matmul by hand, for any sizes: coalesced loads into shared tiles, and 4x4 sums in each thread."""

import numpy as np

import hopsack as hs

TILE, DEPTH, PATCH = 64, 32, 4
THREADS = (TILE // PATCH) ** 2


def stage(tile, matrix, top, left):
    """Neighbouring threads read neighbouring elements. What lies outside the matrix is zero."""
    for at in range(hs.block.rank, tile.size, THREADS):
        row, column = divmod(at, tile.shape[1])
        inside = top + row < matrix.shape[0] and left + column < matrix.shape[1]
        tile[row, column] = matrix[top + row, left + column] if inside else 0


@hs.kernel
def tiled_matmul(a, b, c):
    _, m, n = c.shape
    rest, tile_column = divmod(hs.block.index, (n + TILE - 1) // TILE)
    batch, tile_row = divmod(rest, (m + TILE - 1) // TILE)
    top, left = tile_row * TILE, tile_column * TILE
    row, column = (PATCH * at for at in divmod(hs.block.rank, TILE // PATCH))
    a_tile = hs.shared((TILE, DEPTH), a.dtype)
    b_tile = hs.shared((DEPTH, TILE), b.dtype)

    sums = [hs.zeros(PATCH, dtype=hs.float32)] * PATCH
    for start in range(0, a.shape[2], DEPTH):
        stage(a_tile, a[batch], top, start)
        stage(b_tile, b[batch], start, left)
        hs.block.sync()
        for k in range(0, DEPTH, PATCH):
            a_rows = [a_tile.load((row + i, k), PATCH) for i in range(PATCH)]
            for j in hs.unroll(PATCH):
                b_row = b_tile.load((k + j, column), PATCH)
                sums = [sums[i] + a_rows[i][j] * b_row for i in range(PATCH)]
        hs.block.sync()

    for i in hs.unroll(PATCH):
        for j in hs.unroll(PATCH):
            if top + row + i < m and left + column + j < n:
                c[batch, top + row + i, left + column + j] = sums[i][j]


def blocks(c):
    return c.shape[0] * -(-c.shape[1] // TILE) * -(-c.shape[2] // TILE)


def main():
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in ((3, 71, 63), (3, 63, 69)))
    c = np.empty((3, 71, 69), np.float32)
    tiled_matmul(a, b, c, grid=blocks(c), block=THREADS)
    print("largest error:", abs(c - a @ b).max())


if __name__ == "__main__":
    main()
