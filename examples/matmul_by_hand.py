"""x @ w.T, scheduled by hand: TMA, multicast, a specialised ring, wgmma and stmatrix."""

import numpy as np

import hopsack as hs


def define() -> hs.Fusion:
    f = hs.Fusion()
    x = f.input("x", ("M", "K"), hs.bfloat16)
    w = f.input("w", ("N", "K"), hs.bfloat16)
    f.output((x @ w.T).named("d"))
    return f


def schedule(s: hs.Schedule) -> None:
    d = s["d"]
    (m, n), (k,) = d.axes, d.reduce_axes
    acc = s.cache_write(d, "register", name="acc")
    d_s = s.cache_write(d, "shared")
    x_s, w_s = s.cache_read("x", "shared"), s.cache_read("w", "shared")

    # A cluster of two blocks takes 256x256 of the output; each warpgroup 64x256, stored in four pieces.
    mo, mi = d.split(m, 256)
    rank, mi = d.split(mi, 128)
    wg, m64 = d.split(mi, 64)
    no, ni = d.split(n, 256)
    piece, n64 = d.split(ni, 64)
    d.reorder(mo, no, rank, wg, piece, m64, n64)

    # As many clusters as fit on the GPU walk the tiles, in bands that share operands in the L2.
    tile = d.fuse(mo, no)
    wave, slot = d.remap(tile, group=8).split(tile, s.target.resident_clusters)
    d.reorder(slot, wave).bind(slot, "block").bind(rank, "cluster_rank").bind(wg, "warpgroup")

    # A warp of its own keeps four slices of K in flight; the two blocks share each load of w.
    ko, ki = acc.split(k, 64)
    acc.compute_at(d, wg).reorder(ko, *acc.axes, ki).tensorize((*acc.axes, ki), hs.wgmma())
    for operand in (x_s, w_s):
        operand.compute_at(acc, ko).tensorize(operand.axes, hs.tma_load())
    w_s.multicast(rank)
    s.warp_specialize(s.circular_buffer([x_s, w_s], stages=4, in_flight=1))

    # One piece is written to shared memory while TMA stores the last.
    d_s.compute_at(d, piece).tensorize(d_s.axes, hs.stmatrix())
    s.circular_buffer([d_s], stages=2)
    d.tensorize((m64, n64), hs.tma_store()).launch_early()


if __name__ == "__main__":
    x, w = np.random.default_rng(0).standard_normal((2, 512, 256)).astype(hs.bfloat16.numpy)
    y = hs.compile(define(), schedule=schedule)(x, w).astype(np.float64)
    exact = x.astype(np.float64) @ w.astype(np.float64).T
    print(f"relative error {np.linalg.norm(y - exact) / np.linalg.norm(exact):.1e}")
