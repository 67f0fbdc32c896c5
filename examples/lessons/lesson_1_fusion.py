"""Lesson 1: a first fusion. State the maths once, and then choose how it runs."""

import numpy as np

import hopsack as hs


def define():
    # A fusion is maths and nothing else. "M" and "N" are sizes that are known only at each call.
    f = hs.Fusion()
    x = f.input("x", ("M", "N"), hs.float32)
    b = f.input("b", ("N",), hs.float32)

    # These lines compute nothing: they record operations. A name lets a schedule find one.
    shifted = (x + b).named("shifted")
    f.output(hs.relu(shifted).named("y"))
    return f


def automatic(s):
    """Leave it to Hopsack"""
    # This is what hs.compile(f) does by itself. It calls the same primitives that you will.
    hs.auto_schedule(s)


def a_block_a_row(stage):
    rows, columns = stage.axes
    stage.bind(rows, "block")
    stage.split(columns, 128)  # the compiler deals an inner loop of fixed size to the block's threads


def fused(s):
    """One kernel, by hand"""
    # Each operation is a stage, with a loop for each axis. A stage that is left alone is inlined.
    #
    # for m (block): for no: for ni < 128 (thread):
    #   y[m, n] = relu(x[m, n] + b[n])
    a_block_a_row(s["y"])


def unfused(s):
    """Two kernels"""
    # compute_root gives a stage a kernel of its own, and an array in global memory.
    #
    # for m (block): for no: for ni < 128 (thread):
    #   shifted[m, n] = x[m, n] + b[n]
    # for m (block): for no: for ni < 128 (thread):
    #   y[m, n] = relu(shifted[m, n])
    a_block_a_row(s["shifted"].compute_root())
    a_block_a_row(s["y"])


STEPS = [automatic, fused, unfused]


def main(device=None):
    random = np.random.default_rng(0)
    x, b = random.standard_normal((20, 200), np.float32), random.standard_normal(200, np.float32)

    for step in STEPS:
        # With no device named, it runs on a Hopper GPU if there is one, and else in the simulator.
        program = hs.compile(define(), schedule=step, device=device)

        # Whatever the schedule, the answer is the same.
        assert (program(x, b) == np.maximum(x + b, 0)).all()

        # A plan is what a call would launch. Print all of plan.explain() to see more than its loops.
        plan = program.lower(x, b)
        print(f"\n== {step.__doc__}", *plan.kernels, plan.loop_nest, sep="\n")

        # What differs is the cost. Unfused, `shifted` goes out to global memory and comes back.
        print("Sectors of global memory, 32 bytes each:", sum(plan.simulate(x, b).sectors.values()))


if __name__ == "__main__":
    main()
