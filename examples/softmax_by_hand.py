"""A row softmax, scheduled by hand with the matmul's primitives: TMA, a ring and warp specialisation."""

import numpy as np

import hopsack as hs

COLUMNS = 1024
ROWS_PER_TILE = 8


def define() -> hs.Fusion:
    f = hs.Fusion()
    x = f.input("x", ("M", COLUMNS), hs.float16)
    f.output(hs.softmax(x).named("p"))
    return f


def along_row(stage, columns) -> None:
    """The lanes of a warp take 16 bytes each, side by side, until the row ends."""
    vectors, element = stage.split(columns, 8)
    step, lane = stage.split(vectors, 32)
    stage.reorder(lane, step).bind(lane, "lane").unroll(step).vectorize(element)


def schedule(s: hs.Schedule) -> None:
    p = s["p"]
    rows, columns = p.axes
    x_s = s.cache_read("x", "shared")
    x_r = s.cache_read(x_s, "register")

    # As many blocks as fit on the GPU walk the tiles of rows; each warp takes one row of a tile.
    tile, row = p.split(rows, ROWS_PER_TILE)
    wave, slot = p.split(tile, s.target.resident_clusters)
    p.reorder(slot, wave).bind(slot, "block").bind(row, "warp").launch_early()
    along_row(p, columns)

    # The warp loads its row into registers once, and sweeps it for the maximum and for the sum.
    along_row(x_r.compute_at(p, row), x_r.axes[1])
    for total in (s["p.max"], s["p.sum"]):
        along_row(total.compute_at(p, row), total.reduce_axes[0])

    # A warp of its own keeps three tiles in flight.
    x_s.compute_at(p, wave).tensorize(x_s.axes, hs.tma_load())
    s.warp_specialize(s.circular_buffer([x_s], stages=3))


def main() -> None:
    x = np.random.default_rng(0).standard_normal((100, COLUMNS)).astype(np.float16)
    program = hs.compile(define(), schedule=schedule)
    print(program.lower(x).explain())
    print("Rows sum to", program(x).sum(axis=1, dtype=np.float32)[:4])


if __name__ == "__main__":
    main()
