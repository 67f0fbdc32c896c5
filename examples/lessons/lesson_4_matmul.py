"""Lesson 4: a bfloat16 matmul, from the naive schedule to the speed of cuBLAS.

Each step is a whole schedule for the same maths, d = x @ w.T, and makes one change to the step before.
Run this file to see how each step changes the loops, and `python -m benchmarks.lessons matmul` to time them.
"""

import difflib

import numpy as np

import hopsack as hs


def define():
    f = hs.Fusion()
    x = f.input("x", ("M", "K"), hs.bfloat16)
    w = f.input("w", ("N", "K"), hs.bfloat16)
    f.output((x @ w.T).named("d"))
    return f


# Part one: ordinary threads.


def naive(s):
    """A thread an element"""
    # for mo, no (block): for mi < 16, ni < 16 (thread):
    #   for k: d[m, n] += x[m, k] * w[n, k]        two loads from global memory for each product
    d = s["d"]
    (mo, mi), (no, ni) = (d.split(axis, 16) for axis in d.axes)
    d.reorder(mo, no, mi, ni)
    d.bind(mo, "block").bind(no, "block").bind(mi, "thread").bind(ni, "thread")


def slice_k(s, loop):
    """Sums in registers at `loop` of d, over slices of K that the block first copies to shared memory."""
    acc = s.cache_write("d", "register", name="acc").compute_at("d", loop)
    ko, ki = acc.split(acc.reduce_axes[0], 64)
    acc.reorder(ko, *acc.axes, ki)
    for name in ("x", "w"):
        s.cache_read(name, "shared").compute_at(acc, ko)
    return acc, ki


def operands(s):
    return [s["x_shared"], s["w_shared"]]


def shared_tiles(s):
    """Tiles in shared memory"""
    # for mo, no (block): for mi < 16, ni < 16 (thread):
    #   for ko:
    #     x_shared[16, 64], w_shared[16, 64] = ...   coalesced, and each element then serves 16 threads
    #     for ki < 64: acc += x_shared[mi, ki] * w_shared[ni, ki]
    naive(s)
    slice_k(s, s["d"].loops[3])
    for operand in operands(s):
        operand.set_layout(padding=8)  # or every row would start in the same bank


def register_tiles(s):
    """8 x 8 elements a thread"""
    # for mo, no (block): for mi < 16, ni < 16 (thread):
    #   for ko:
    #     x_shared[128, 64], w_shared[128, 64] = ...
    #     for ki < 64: acc[8, 8] += ...              8 + 8 loads feed 64 products
    d = s["d"]
    (mo, m128), (no, n128) = (d.split(axis, 128) for axis in d.axes)
    (m8, mi), (n8, ni) = d.split(m128, 16), d.split(n128, 16)  # new
    d.reorder(mo, no, mi, ni, m8, n8).unroll(m8).unroll(n8)
    d.bind(mo, "block").bind(no, "block").bind(mi, "thread").bind(ni, "thread")
    slice_k(s, ni)
    for operand in operands(s):
        operand.set_layout(padding=4)


def vectors(s):
    """Vector loads from shared memory"""
    #     for kio < 16: acc[8, 8] += 4 terms each    a load brings 8 bytes, and not 2
    register_tiles(s)
    acc = s["acc"]
    kio, k4 = acc.split(acc.loops[-1], 4)
    acc.reorder(kio, *acc.axes, k4).vectorize(k4)


# Part two: tensor cores, and how to keep them fed.


def cut(s, rows, columns):
    """Cuts d into tiles, and each tile into bands of 64 rows, which is what a warpgroup multiplies."""
    d = s["d"]
    (mo, mi), (no, ni) = d.split(d.axes[0], rows), d.split(d.axes[1], columns)
    band, m64 = d.split(mi, 64)
    d.reorder(mo, no, band, m64, ni)
    return d.fuse(mo, no), band


def multiply(s, band):
    s["d"].bind(band, "warpgroup")
    acc, ki = slice_k(s, band)
    acc.tensorize((*acc.axes, ki), hs.wgmma())


def wgmma(s):
    """Tensor cores"""
    # for tile (block): for band < 2 (warpgroup):
    #   for ko:
    #     x_shared[128, 64], w_shared[128, 64] = ...
    #     wgmma acc[64, 128] += ...                  reads shared memory by itself
    tile, band = cut(s, 128, 128)
    s["d"].bind(tile, "block")
    multiply(s, band)
    s.assume(s.symbols["K"] % 8 == 0)  # fewer guards, so fewer registers: two blocks fit a multiprocessor
    for operand in operands(s):
        operand.set_layout(swizzle=0)  # only for the lesson: the default is the next step


def swizzle(s):
    """Swizzled tiles"""
    # The loops stay. Each row's 16-byte pieces are permuted, so that the copies meet no bank conflict.
    wgmma(s)
    for operand in operands(s):
        operand.set_layout(swizzle=128)


def load_with_tma(s):
    for operand in operands(s):
        operand.tensorize(operand.axes, hs.tma_load())


def tma_loads(s):
    """TMA loads"""
    #   for ko:
    #     tma_load x_shared, w_shared; wait          one thread asks; no registers, indices or guards
    #     wgmma; wait
    swizzle(s)
    load_with_tma(s)


def ring(s):
    """A ring of three slices"""
    #   tma_load slices 0 and 1
    #   for ko:
    #     wait for slice ko; wgmma
    #     wait for the wgmma before; tma_load slice ko + 2 into its slot
    tma_loads(s)
    s.circular_buffer(operands(s), stages=3, in_flight=1)


def pipeline(s, band):
    """Part two so far. Only one block of wide tiles fits a multiprocessor, so its ring can be longer."""
    multiply(s, band)
    load_with_tma(s)
    return s.circular_buffer(operands(s), stages=4, in_flight=1)


def wide_tiles(s):
    """Tiles of 128 x 256"""
    #     wgmma acc[64, 256] += ...                  a quarter fewer bytes loaded for each product
    tile, band = cut(s, 128, 256)  # new
    s["d"].bind(tile, "block")
    return pipeline(s, band)


def specialised(s):
    """Warp specialisation"""
    # producer:  for ko: wait for a free slot; tma_load
    # consumers: for ko: wait for a full slot; wgmma; release the slot before
    s.warp_specialize(wide_tiles(s))


# Part three: what happens between tiles, and between blocks.


def persist(s, tile):
    wave, slot = s["d"].split(tile, s.target.resident_clusters)
    s["d"].reorder(slot, wave).bind(slot, "block")


def persistent(s):
    """Persistent blocks"""
    # for slot < as many as fit on the GPU (block):
    #   for wave: ...                                the next tile loads while this one is stored
    tile, band = cut(s, 128, 256)
    persist(s, tile)  # new
    s.warp_specialize(pipeline(s, band))
    return tile


def l2_order(s):
    """Tiles in L2 order"""
    # 0 1 2 3      0 2 4 6
    # 4 5 6 7  =>  1 3 5 7                           a wave covers a squarer patch, and so reads less
    s["d"].remap(persistent(s), group=8)


def store_with_tma(s):
    d = s["d"]
    *_, m64, ni = d.loops
    piece, n64 = d.split(ni, 64)
    d.reorder(piece, m64, n64)
    d_shared = s.cache_write(d, "shared").compute_at(d, piece)
    s.circular_buffer([d_shared.tensorize(d_shared.axes, hs.stmatrix())], stages=2)
    d.tensorize((m64, n64), hs.tma_store())


def tma_stores(s):
    """stmatrix and TMA stores"""
    #   for piece < 4:
    #     stmatrix d_shared[64, 64] = acc
    #     tma_store d = d_shared                     whole rows, and no thread waits for them
    l2_order(s)
    store_with_tma(s)


def multicast(s):
    """Multicast in clusters of two"""
    # for slot (block): for rank < 2 (cluster_rank):
    #   tma_load x_shared, and half of w_shared for both blocks
    tile, band = cut(s, 256, 256)
    rank, band = s["d"].split(band, 2)  # new
    s["d"].bind(rank, "cluster_rank").remap(tile, group=8)
    persist(s, tile)
    s.warp_specialize(pipeline(s, band))
    store_with_tma(s)
    s["w_shared"].multicast(rank)  # new


def early_launch(s):
    """Dependent launch"""
    # The kernel sets up its barriers while the one before it ends. This is examples/matmul_by_hand.py.
    multicast(s)
    s["d"].launch_early()


STEPS = [
    *(naive, shared_tiles, register_tiles, vectors),
    *(wgmma, swizzle, tma_loads, ring, wide_tiles, specialised),
    *(persistent, l2_order, tma_stores, multicast, early_launch),
]


def main(device=None):
    # No size is a multiple of a tile. Small integers make every sum exact, in any order.
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (rows, 136)).astype(hs.bfloat16.numpy) for rows in (136, 40))
    expected = (x.astype(np.float32) @ w.astype(np.float32).T).astype(x.dtype)

    # Each step prints the lines of the loop nest that it removes (-) and adds (+).
    before = []
    for number, step in enumerate(STEPS, 1):
        program = hs.compile(define(), schedule=step, device=device)
        assert (program(x, w) == expected).all()

        plan = program.lower(x, w)
        loops = plan.loop_nest.splitlines()
        print(f"\n== Step {number}: {step.__doc__}\n{plan.kernels[0]}")
        print(*list(difflib.unified_diff(before, loops, n=1, lineterm=""))[2:], sep="\n")
        before = loops
        if step in (wgmma, swizzle):
            print("Bank conflicts:", sum(plan.simulate(x, w).bank_conflicts.values()))


if __name__ == "__main__":
    main()
