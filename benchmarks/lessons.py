"""Times each step of the matmul lesson beside cuBLAS: `python -m benchmarks.lessons`."""

import argparse

import torch

import hopsack as hs
from benchmarks import results, tables, timing
from examples.lessons.lesson_4_matmul import STEPS, define

SIZE = 4096
MAX_ERROR = 3e-3
SLOW_STEPS = STEPS[:4]
"""Those without tensor cores. They take milliseconds, so a cold L2 and many calls would change nothing."""


def checked(step, x, w, exact):
    program = hs.compile(define(), schedule=step, device="cuda")
    # In reused memory, an element left unwritten would hold the right answer of the step before.
    result = torch.full_like(exact, torch.nan, dtype=x.dtype)
    program(x, w, out=result)
    error = ((result.double() - exact).norm() / exact.norm()).item()
    if not error < MAX_ERROR:
        raise SystemExit(f"Step {step.__name__} is wrong: its relative error is {error:.2e}.")
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_option(parser)
    options, machine = parser.parse_args(), results.machine()
    sets = timing.sets_for(3 * SIZE**2 * hs.bfloat16.itemsize)
    inputs = [torch.randn(2, SIZE, SIZE, dtype=torch.bfloat16, device="cuda").unbind() for _ in range(sets)]
    x, w = inputs[0]
    exact = x.double() @ w.double().T
    programs = {step: checked(step, x, w, exact) for step in STEPS}

    fast = {step: lambda at, program=program: program(*inputs[at]) for step, program in programs.items()}
    slow = {step: fast.pop(step) for step in SLOW_STEPS}
    fast["cuBLAS"] = lambda at: inputs[at][0] @ inputs[at][1].T
    times = timing.microseconds(slow, 1, rounds=1, calls=1)
    times |= timing.microseconds(fast, sets, rounds=9, milliseconds=15)
    rows = [{"step": step.__doc__, "microseconds": times[step]} for step in STEPS]
    figures = {"machine": machine, "size": SIZE, "cublas_microseconds": times["cuBLAS"], "rows": rows}
    print(tables.lessons(figures))
    results.record(options.out, "lessons", figures=figures)


if __name__ == "__main__":
    main()
