"""Times each step of a lesson beside cuBLAS or cuDNN: `python -m benchmarks.lessons [lesson ...]`."""

import argparse
from functools import partial

import torch

import hopsack as hs
from benchmarks import results, tables, timing
from benchmarks.checks import checked_error
from benchmarks.measured import error_of
from benchmarks.workloads.attention import WORKLOADS
from examples.lessons import lesson_4_matmul, lesson_5_attention
from hopsack.compiler import compile_log

SIZE = 4096
MAX_ERROR = 3e-3
ATTENTION = WORKLOADS["causal-128"]
"""The lesson's first step keeps 12 GiB of scores and weights at this size."""


def checked(lesson, inputs, shape, check):
    """The program of each step. `check` takes a result of this shape, and raises if it is wrong."""
    programs = {step: hs.compile(lesson.define(), schedule=step, device="cuda") for step in lesson.STEPS}
    compile_log.assemble(lesson.__name__, (x.lower(*inputs)._compiled for x in programs.values()))
    for step, program in programs.items():
        # In reused memory, an element left unwritten would hold the right answer of the step before.
        result = torch.full(shape, torch.nan, dtype=torch.bfloat16, device="cuda")
        program(*inputs, out=result)
        try:
            check(result)
        except ArithmeticError as error:
            raise SystemExit(f"Step {step.__name__}: {error}") from error
    return programs


def timed(programs, inputs, peer, *, slow, calls):
    """A row for each step, and the time of `peer`, which takes the number of a set of inputs.

    The first `slow` steps take milliseconds, so a cold L2 and many calls would change nothing.
    """
    fast = {step: lambda at, program=program: program(*inputs[at]) for step, program in programs.items()}
    times = timing.microseconds({x: fast.pop(x) for x in list(programs)[:slow]}, 1, rounds=1, calls=1)
    times |= timing.microseconds(fast | {"peer": peer}, len(inputs), rounds=9, milliseconds=15, calls=calls)
    return [{"step": step.__doc__, "microseconds": times[step]} for step in programs], times["peer"]


def matmul():
    sets = timing.sets_for(3 * SIZE**2 * hs.bfloat16.itemsize)
    inputs = [torch.randn(2, SIZE, SIZE, dtype=torch.bfloat16, device="cuda").unbind() for _ in range(sets)]
    x, w = inputs[0]
    exact = x.double() @ w.double().T

    def check(result):
        checked_error([result], [exact], MAX_ERROR)

    programs = checked(lesson_4_matmul, inputs[0], exact.shape, check)
    rows, cublas = timed(programs, inputs, lambda at: inputs[at][0] @ inputs[at][1].T, slow=4, calls=8)
    return {"size": SIZE, "cublas_microseconds": cublas, "rows": rows}


def attention():
    inputs = [ATTENTION.make(), ATTENTION.make()]  # each set is larger than three times the L2
    check = partial(error_of, ATTENTION, exact=ATTENTION.exact(*inputs[0]))
    programs = checked(lesson_5_attention, inputs[0], inputs[0][0].shape, check)
    theirs = [ATTENTION.peers["cuDNN"](*arrays) for arrays in inputs]
    rows, cudnn = timed(programs, inputs, lambda at: theirs[at](), slow=1, calls=len(inputs))
    return {"flops": ATTENTION.flops, "cudnn_microseconds": cudnn, "rows": rows}


LESSONS = {
    "matmul": (matmul, "lessons", tables.lessons),
    "attention": (attention, "attention lesson", tables.attention_lesson),
}
"""For each lesson, what measures it, its section of the results, and what makes its table."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", metavar="lesson", help="matmul or attention; both by default")
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.lessons) - set(LESSONS):
        parser.error(f"no such lesson: {', '.join(unknown)}")
    machine = results.machine()
    for name in options.lessons or LESSONS:
        measure, section, table = LESSONS[name]
        figures = {"machine": machine, **measure()}
        print(table(figures))
        results.record(options.out, section, figures=figures)


if __name__ == "__main__":
    main()
