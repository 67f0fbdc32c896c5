"""Two products in one kernel, `relu(x @ w.T) @ v`: the first's accumulator is the second's A operand."""

import numpy as np

import hopsack as hs
from tests.support.scheduled import Case


def layer(x, w, v):
    hidden = hs.relu(hs.matmul(x, w.T, dtype=hs.float32).named("first")).named("hidden")
    return hidden.astype(x.dtype).named("rounded") @ v


class ChainedCase(Case):
    def __init__(self, **sizes):
        sizes = {"M": 136, "H": 104, "D": 32, "N": 32, **sizes}
        super().__init__(layer, "MD HD HN", hs.bfloat16, fixed="DN", **sizes)

    def inputs(self, **sizes):
        """So small that the hidden layer is exact in 16 bits."""
        return [np.sign(x) for x in super().inputs(**sizes)]


def chained(
    s,
    *,
    warpgroups=2,
    width=32,
    lag=True,
    stagger=True,
    persistent=True,
    load=hs.tma_load,
    stages=2,
    specialized=True,
    parts=1,
):
    """Each step takes `width` hidden units. `stages` of 0 is no ring, and `parts` is for rfactor."""
    y = s["y"]
    acc = s.cache_write(y, "register", name="acc")
    tiles = [s.cache_read(name, "shared", name=f"{name}_s") for name in map(str, s.inputs)]
    slot, rows = y.split(y.axes[0], 64 * warpgroups)
    wg, _ = y.split(rows, 64)
    wave = slot
    if persistent:
        wave, slot = y.split(slot, s.target.resident_clusters)
        slot = y.reverse(slot, every_other=wave)
        y.reorder(slot, wave)
    y.bind(slot, "block").bind(wg, "warpgroup")

    step, unit = acc.split(acc.reduce_axes[0], width)
    acc.compute_at(y, wg)
    if parts > 1:
        part, step = acc.split(step, parts=parts)
        total, acc = acc, acc.rfactor(part, name="part")
        acc.compute_at(total.reorder(part, *total.axes), part)
    acc.reorder(step, *acc.axes, unit).tensorize((*acc.axes[-2:], unit), hs.wgmma())
    first = s["first"].compute_at(acc, step)
    first.tensorize((*first.axes, *first.reduce_axes), hs.wgmma())
    s["hidden"].compute_at(acc, step)
    s["rounded"].compute_at(acc, step)
    for tile, place in zip(tiles, [(y, wave), (acc, step), (acc, step)], strict=False):
        tile.compute_at(*place)
        if load:
            tile.tensorize(tile.axes, load())
        if stages:
            ring = s.circular_buffer([tile], stages=1 if tile is tiles[0] else stages)
            if specialized:
                s.warp_specialize(ring)
    if lag:
        acc.lag(step)
    if stagger:
        y.stagger(wg, step)
    return s
