"""Lesson 2: split, bind and vectorise, and why it matters which loop the threads take.

Global memory moves in sectors of 32 bytes. When the 32 threads of a warp load together, they pay for every
sector that any of them touches. The simulator counts these, so no GPU is needed to see the waste.
"""

import re

import numpy as np

import hopsack as hs


def define():
    f = hs.Fusion()
    f.output((f.input("x", ("M", "N"), hs.float32) * 2).named("y"))
    return f


def threads_down_a_column(s):
    """Threads down a column"""
    # split makes two loops of one. The factor need not divide the size: the tail gets a guard.
    # bind runs a loop's iterations side by side. A loop that is not bound runs in order.
    #
    # for mo (block): for mi < 32 (thread):
    #   for n:
    #     if 32*mo + mi < M: y[32*mo + mi, n] = ...
    #
    # Neighbouring threads are a whole row apart, so each takes 4 bytes from a sector of its own.
    y = s["y"]
    m, _ = y.axes
    mo, mi = y.split(m, 32)
    y.bind(mo, "block").bind(mi, "thread")


def threads_along_a_row(s):
    """Threads along a row"""
    # for m, no (block): for ni < 32 (thread):
    #   y[m, 32*no + ni] = ...
    #
    # Now eight neighbours share each sector, and no byte is wasted. Such accesses are called coalesced.
    y = s["y"]
    m, n = y.axes
    no, ni = y.split(n, 32)
    y.bind(m, "block").bind(no, "block").bind(ni, "thread")


def vectors(s):
    """Four elements a thread"""
    # for m, noo (block): for noi < 32 (thread):
    #   y[m, 128*noo + 4*noi + (0, 1, 2, 3)] = ...
    #
    # The same sectors, for a quarter of the instructions: v4 in the PTX is one load of 16 bytes.
    # The last vector of a row might be cut short, so there are narrow loads too.
    y = s["y"]
    m, n = y.axes
    no, ni = y.split(n, 4)
    noo, noi = y.split(no, 32)
    y.bind(m, "block").bind(noo, "block").bind(noi, "thread").vectorize(ni)


def whole_vectors(s):
    """Whole vectors only"""
    # Promise that no vector is cut short, and the narrow loads go. Each launch checks the promise.
    vectors(s)
    s.assume(s.symbols["N"] % 4 == 0)


STEPS = [threads_down_a_column, threads_along_a_row, vectors, whole_vectors]


def main(device=None):
    x = np.random.default_rng(0).standard_normal((50, 200), np.float32)

    for step in STEPS:
        program = hs.compile(define(), schedule=step, device=device)
        assert (program(x) == x * 2).all()

        plan = program.lower(x)
        print(f"\n== {step.__doc__}", *plan.kernels, plan.loop_nest, sep="\n")
        sectors = sum(plan.simulate(x).sectors.values())
        print(f"Sectors: {sectors:,}, where x and y fill {2 * x.nbytes // 32:,}")
        print("Loads in the PTX:", *sorted(set(re.findall(r"ld\.global\S*", plan.kernels[0].ptx))))


if __name__ == "__main__":
    main()
