"""Causal attention as plain maths, scheduled by hand into one kernel that stores no scores."""

import math

import numpy as np

import hopsack as hs


def causal(x, m, n):
    """The scores `x` of the queries `m` and the keys `n`, as the softmax is to see them."""
    return hs.where(n <= m, x, -math.inf)


def define(change=causal) -> hs.Fusion:
    f = hs.Fusion()
    q = f.input("q", ("B", "H", "M", 128), hs.bfloat16)
    k, v = (f.input(name, ("B", "H", "N", 128), hs.bfloat16) for name in "kv")
    x = hs.einsum("bhmd,bhnd->bhmn", q, k).named("qk") * 128**-0.5
    p = hs.softmax(change(x, hs.arange(q.shape[2])[:, None], hs.arange(k.shape[2]))).named("p")
    f.output(hs.einsum("bhmn,bhnd->bhmd", p, v).named("o"))
    return f


def schedule(s: hs.Schedule) -> None:
    o, qk = s["o"], s["qk"]
    acc = s.online(o, [s["p.max"], s["p.sum"]])  # one pass over the keys; o becomes acc / p.sum
    q_s, k_s, v_s = (s.cache_read(name, "shared") for name in "qkv")
    o_s = s.cache_write(o, "shared")

    # A block takes 128 queries, and each warpgroup 64. The longest tiles of each 8 heads come first.
    b, h, m, d = o.axes
    mo, mi = o.split(m, 128)
    wg, m64 = o.split(mi, 64)
    tile = o.fuse(b, h, o.reverse(mo))
    o.remap(tile, group=8).bind(tile, "block").bind(wg, "warpgroup")

    # Each step multiplies by 128 keys, takes the weights in registers, and multiplies by 128 values.
    no, ni = acc.split(acc.reduce_axes[0], 128)
    acc.compute_at(o, wg).reorder(no, *acc.axes[2:], ni).tensorize((*acc.axes[2:], ni), hs.wgmma())
    qk.compute_at(acc, no).tensorize(qk.loops[2:], hs.wgmma())
    s["o_scores"].compute_at(acc, no)

    # Masked steps are left out. The weights are computed while the tensor cores run other products.
    acc.skip(no).lag(no)
    o.stagger(wg, no)

    # Warps of their own load the queries once, and keep two steps of keys and values in flight.
    for operand, place, stages in ((q_s, (o, tile), 1), (k_s, (acc, no), 2), (v_s, (acc, no), 2)):
        operand.compute_at(*place).tensorize(operand.axes, hs.tma_load())
        s.warp_specialize(s.circular_buffer([operand], stages=stages))
    o_s.compute_at(o, wg).tensorize(o_s.axes, hs.stmatrix())
    o.tensorize((m64, d), hs.tma_store()).launch_early()


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 300, 128)).astype(hs.bfloat16.numpy)
    y = hs.compile(define(), schedule=schedule)(q, k, v).astype(np.float64)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.astype(np.float64).mT * 128**-0.5))
    exact = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)
    print(f"relative error {np.linalg.norm(y - exact) / np.linalg.norm(exact):.1e}")
