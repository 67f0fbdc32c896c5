"""Batched products whose second operand is gathered or masked, with data and a schedule that keeps TMA."""

import numpy as np

import hopsack as hs
from tests.support.scheduled import Case


class Indirect(Case):
    """A case whose inputs are given as arrays. `shapes` has a letter for each size; `fixed` lists some."""

    def __init__(self, function, shapes, *, fixed="", **arrays):
        self.arrays, self.tolerance, self.shapes = arrays, 0, shapes.split()
        self.fusion, inputs = hs.Fusion(), {}
        for (name, array), letters in zip(arrays.items(), self.shapes, strict=True):
            shape = [n if x in fixed else x for x, n in zip(letters.strip("-"), array.shape, strict=True)]
            inputs[name] = self.fusion.input(name, tuple(shape), getattr(hs, array.dtype.name))
        self.fusion.output(function(**inputs).named("y"))

    def inputs(self, **arrays):
        return list((self.arrays | arrays).values())


def small_integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(hs.bfloat16.numpy)


def experts(expert, *, clamp=False, K=72):
    def function(x, w, expert):
        return x @ w[hs.clip(expert, 0, w.shape[0] - 1) if clamp else expert]

    x, w = small_integers(len(expert), 20, K), small_integers(3, K, 40, seed=1)
    return Indirect(function, "BMK EKN B", x=x, w=w, expert=expert)


def below_length(v, lengths):
    return hs.where(hs.arange(v.shape[1])[:, None] < lengths[:, None, None], v, 0)


def masked(lengths, *, K=200):
    """The rows of `v` from each length on hold NaN."""
    p, v = small_integers(len(lengths), 8, K), small_integers(len(lengths), K, 64, seed=1)
    for rows, length in zip(v, lengths.tolist(), strict=True):
        rows[max(length, 0) :] = np.nan
    return Indirect(
        lambda p, v, lengths: p @ below_length(v, lengths), "BMK BKN B", p=p, v=v, lengths=lengths
    )


def paged(page, lengths, owned):
    """Each sequence owns that many shuffled pages. All else in the cache, and in the table, is garbage."""

    def function(p, cache, table, lengths):
        rows = hs.take(cache[:, 1], hs.clip(table, 0, cache.shape[0] - 1), axis=0)
        v = hs.reshape(rows, (p.shape[0], -1, cache.shape[-1]))
        return p[:, :, : v.shape[1]] @ below_length(v, lengths)

    count = len(lengths) * owned
    table = np.random.default_rng(2).permutation(count).reshape(-1, owned).astype(np.int32)
    cache = np.full((count, page, 2, 64), np.nan, hs.bfloat16.numpy).swapaxes(1, 2)
    for numbers, length in zip(table, lengths, strict=True):
        for row, values in enumerate(small_integers(min(max(length, 0), owned * page), 64, seed=1)):
            cache[numbers[row // page], 1, row % page] = values
        numbers[-(-max(length, 0) // page) :] = -(2**31)
    arrays = {"cache": cache, "table": table, "lengths": np.array(lengths, np.int32)}
    p = small_integers(len(lengths), 8, owned * page)
    return Indirect(function, "BMK PHRN BT B", fixed="HR", p=p, **arrays)


def batched_matmul(s, *, depth=64, stages=2, specialized=True, pingpong=False, multicast=False):
    """Persistent blocks take tiles of 64x64. Both operands come through TMA, in one ring if `stages`."""
    y = s["y"]
    (b, m, n), (k,) = y.axes, y.reduce_axes
    acc = s.cache_write(y, "register", name="acc")
    operands = [s.cache_read(source, "shared", readers=[acc]) for source in acc.producers]
    mo, mi = y.split(m, 64 * (1 + multicast))
    rank, mi = y.split(mi, 64)
    no, ni = y.split(n, 64)
    y.reorder(b, mo, no, rank, mi, ni)
    wave, slot = y.split(y.fuse(b, mo, no), s.target.resident_clusters)
    y.reorder(slot, wave).bind(slot, "block").bind(rank, "cluster_rank").launch_early()
    if pingpong:
        y.alternate(wave)
    ko, ki = acc.split(k, depth)
    acc.compute_at(y, rank).reorder(ko, *acc.axes, ki).tensorize((*acc.axes[1:], ki), hs.wgmma())
    for operand in operands:
        operand.compute_at(acc, ko).tensorize(operand.axes[1:], hs.tma_load())
    if multicast:
        operands[1].multicast(rank)
    if stages:
        ring = s.circular_buffer(operands, stages=stages)
        if specialized:
            s.warp_specialize(ring)
    return s
