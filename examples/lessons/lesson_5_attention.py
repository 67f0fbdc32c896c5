"""Lesson 5: causal attention, from three kernels to one at full speed.

Each step is a whole schedule for the same maths, o = softmax(mask(q @ k.T)) @ v, and makes one change to
the step before. Run this file to see how each step changes the loops, and
`python -m benchmarks.lessons attention` to time them.
"""

import difflib
import math
import re

import numpy as np

import hopsack as hs

HEAD = 128


def define():
    f = hs.Fusion()
    q = f.input("q", ("B", "H", "M", HEAD), hs.bfloat16)
    k, v = (f.input(name, ("B", "H", "N", HEAD), hs.bfloat16) for name in "kv")
    x = hs.einsum("bhmd,bhnd->bhmn", q, k).named("qk") * HEAD**-0.5
    x = hs.where(hs.arange(k.shape[2]) <= hs.arange(q.shape[2])[:, None], x, -math.inf)
    f.output(hs.einsum("bhmn,bhnd->bhmd", hs.softmax(x).named("p"), v).named("o"))
    return f


# Part one: keep the scores out of memory.


def three_kernels(s):
    """Three kernels"""
    # kernel 1: qk = q @ k.T                         M x N scores for each head go to global memory,
    # kernel 2: p = softmax(mask(qk))                come back, go out again as weights,
    # kernel 3: o = p @ v                            and come back once more
    s["qk"].compute_root()
    s["p"].compute_root()
    hs.auto_schedule(s)  # each is a kernel of lessons 3 and 4


def cut(s):
    """Joins the three reductions, and cuts o into tiles of 128 queries, of which a warpgroup takes 64."""
    o = s["o"]
    s.online(o, [s["p.max"], s["p.sum"]])
    mo, mi = o.split(o.axes[2], 128)
    o.bind(o.split(mi, 64)[0], "warpgroup")
    return mo


def walk_keys(s, mo):
    """Gives each tile to a block, which takes 128 keys a step. The products and loads are lesson 4's."""
    o, qk, acc = s["o"], s["qk"], s["o_online"]
    tile = o.fuse(*o.axes[:2], mo)
    o.bind(tile, "block")
    no, ni = acc.split(acc.reduce_axes[0], 128)
    acc.compute_at(o, warpgroups(s)).reorder(no, *acc.axes[2:], ni).tensorize((*acc.axes[2:], ni), hs.wgmma())
    qk.compute_at(acc, no).tensorize(qk.loops[2:], hs.wgmma())
    s["o_scores"].compute_at(acc, no)
    for name, place in (("q", (o, tile)), ("k", (acc, no)), ("v", (acc, no))):
        operand = s.cache_read(name, "shared").compute_at(*place)
        operand.tensorize(operand.axes, hs.tma_load())


def warpgroups(s):
    return s["o"].loops[1]


def steps(s):
    return s["o_online"].loops[2]


def online(s):
    """One pass, online"""
    # for tile (block): for wg < 2 (warpgroup):
    #   for no:
    #     tma_load k_shared, v_shared; wait
    #     wgmma qk[64, 128] = q_shared @ k_shared.T
    #     if the maximum of qk has grown: rescale p.sum and acc to the new one
    #     weights = exp(qk - maximum); p.sum += weights
    #     wgmma acc[64, 128] += weights @ v_shared   the weights never leave the registers
    #   o = acc / p.sum
    walk_keys(s, cut(s))


def load_ahead(s):
    for name, stages in (("q", 1), ("k", 2), ("v", 2)):
        s.warp_specialize(s.circular_buffer([f"{name}_shared"], stages=stages))


def rings(s):
    """Specialised rings"""
    # producers: for no: wait for a free slot; tma_load
    # consumers: for no: wait for k; wgmma; release k; weights; wait for v; wgmma; release v
    online(s)
    load_ahead(s)


# Part two: do less, and keep the tensor cores busy.


def skip(s):
    """Masked steps skipped"""
    #   for no <= the tile's number:                 later keys are hidden from all its queries
    rings(s)
    s["o_online"].skip(steps(s))


def lag(s):
    """The second product a step late"""
    #   for no:
    #     wgmma qk of this step; wgmma acc of the step before
    #     wait for qk; weights                       while the second product runs
    #     wait for acc
    skip(s)
    s["o_online"].lag(steps(s))


def stagger(s):
    """Warpgroups in turn"""
    # warpgroup 0: products; weights;  products; weights
    # warpgroup 1:           products; weights;  products
    lag(s)
    s["o"].stagger(warpgroups(s), steps(s))


# Part three: the order of the tiles, and what happens between them.


def longest_first(s):
    """Longest tiles first"""
    # A head's tiles take 1 2 3 4 steps  =>  4 3 2 1     so the last blocks to start are soon done
    walk_keys(s, s["o"].reverse(cut(s)))  # new
    load_ahead(s)
    s["o_online"].skip(steps(s)).lag(steps(s))
    s["o"].stagger(warpgroups(s), steps(s))


def bands(s):
    """Bands of eight heads"""
    # 4 3 2 1 4 3 2 1  =>  4 4 3 3 2 2 1 1           among as many heads as keep their keys in the L2
    longest_first(s)
    s["o"].remap(s["o"].loops[0], group=8)


def tma_stores(s):
    """stmatrix and TMA stores"""
    #   stmatrix o_shared[64, 128] = acc / p.sum
    #   tma_store o = o_shared
    bands(s)
    o = s["o"]
    o_shared = s.cache_write(o, "shared").compute_at(o, warpgroups(s))
    o_shared.tensorize(o_shared.axes, hs.stmatrix())
    o.tensorize(o.loops[2:], hs.tma_store())


def early_launch(s):
    """Dependent launch"""
    # The kernel sets up its barriers while the one before it ends. This is examples/attention_by_hand.py.
    tma_stores(s)
    s["o"].launch_early()


STEPS = [
    *(three_kernels, online, rings),
    *(skip, lag, stagger),
    *(longest_first, bands, tma_stores, early_launch),
]
ARITHMETIC = re.compile(r"\s*(#|t\d+ =|tile )")
"""The lines of a loop nest that give layouts and intermediate values. The lesson does not print them."""


def main(device=None):
    # The length is no multiple of a tile, and the second tile takes two steps.
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 136, HEAD)).astype(hs.bfloat16.numpy)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.astype(np.float64).mT * HEAD**-0.5))
    expected = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)

    # Each step prints the lines of the loop nest that it removes (-) and adds (+).
    before = []
    for number, step in enumerate(STEPS, 1):
        program = hs.compile(define(), schedule=step, device=device)
        error = np.linalg.norm(program(q, k, v).astype(np.float64) - expected) / np.linalg.norm(expected)
        assert error < 3e-3  # the weights and the result are each rounded to bfloat16

        plan = program.lower(q, k, v)
        print(f"\n== Step {number}: {step.__doc__}", *plan.kernels, sep="\n")
        if step is not three_kernels:
            loops = [line.strip() for line in plan.loop_nest.splitlines() if not ARITHMETIC.match(line)]
            print(*list(difflib.unified_diff(before, loops, n=1, lineterm=""))[2:], sep="\n")
            before = loops


if __name__ == "__main__":
    main()
