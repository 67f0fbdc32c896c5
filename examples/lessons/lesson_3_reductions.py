"""Lesson 3: reductions. A row is summed by a thread, a warp, a block, and then by many blocks.

The fewer and longer the rows, the more threads must share each one to keep the GPU busy.
"""

import numpy as np

import hopsack as hs


def define():
    f = hs.Fusion()
    f.output(hs.sum(f.input("x", ("M", "N"), hs.float32), axis=1).named("total"))
    return f


def a_thread_a_row(s):
    """A thread a row"""
    # A reduction has a loop for each axis of its result, and one for each of its reduce_axes.
    #
    # for mo (block): for mi < 32 (thread):
    #   for n: total[m] += x[m, n]
    #
    # No thread needs another, but they read down a column, which lesson 2 showed to be wasteful.
    total = s["total"]
    mo, mi = total.split(total.axes[0], 32)
    total.bind(mo, "block").bind(mi, "thread")


def a_warp_a_row(s):
    """A warp a row"""
    # Bind a reduction loop, and its threads share the sum. The compiler adds the step that combines them.
    #
    # for mo (block): for mi < 4 (warp): for ni < 32 (lane):
    #   for no: mine += x[m, 32*no + ni]             coalesced
    #   total[m] = the sum of mine over the warp     by shuffles
    total = s["total"]
    mo, mi = total.split(total.axes[0], 4)
    _, ni = total.split(total.reduce_axes[0], 32)
    total.bind(mo, "block").bind(mi, "warp").bind(ni, "lane")


def a_block_a_row(s):
    """A block a row"""
    # for m (block): for ni < 128 (thread):
    #   for no: mine += x[m, 128*no + ni]
    #   total[m] = the sum of mine over the block    by shuffles, then shared memory and a barrier
    total = s["total"]
    _, ni = total.split(total.reduce_axes[0], 128)
    total.bind(total.axes[0], "block").bind(ni, "thread")


def many_blocks_a_row(s):
    """Four blocks a row"""
    # Blocks cannot wait for each other. So rfactor makes a stage of partial sums, one for each part of
    # the row, and a second kernel adds those up. The order is fixed, so results repeat bit for bit.
    #
    # for part < 4, m (block): for ni < 128 (thread):
    #   partial[part, m] = the sum of that quarter of the row, as above
    # for mo (block): for mi < 32 (thread):
    #   for part < 4: total[m] += partial[part, m]
    total = s["total"]
    part, quarter = total.split(total.reduce_axes[0], parts=4)
    _, ni = total.split(quarter, 128)
    partial = total.rfactor(part, name="partial").compute_root()
    partial.bind(partial.axes[0], "block").bind(partial.axes[1], "block").bind(ni, "thread")
    a_thread_a_row(s)


STEPS = [a_thread_a_row, a_warp_a_row, a_block_a_row, many_blocks_a_row]


def main(device=None):
    x = np.random.default_rng(0).random((10, 1120), np.float32)

    for step in STEPS:
        # A schedule may change the order of a sum, and so its last bits.
        program = hs.compile(define(), schedule=step, device=device)
        np.testing.assert_allclose(program(x), x.sum(axis=1, dtype=np.float64), rtol=1e-5)

        plan = program.lower(x)
        print(f"\n== {step.__doc__}", *plan.kernels, plan.loop_nest, sep="\n")
        print(f"Sectors: {sum(plan.simulate(x).sectors.values()):,}, where x fills {x.nbytes // 32:,}")


if __name__ == "__main__":
    main()
