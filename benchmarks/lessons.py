"""Times each step of the matmul lesson beside cuBLAS: `python -m benchmarks.lessons`."""

import torch

import hopsack as hs
from benchmarks import timing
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


def table(times, cublas):
    def row(name, time, gain=""):
        return f"| {name} | {time:,.1f} | {2 * SIZE**3 / time / 1e6:.1f} | {gain} | {cublas / time:.3f} |"

    lines = ["| Step | µs | TFLOP/s | Gain | Fraction of cuBLAS's speed |", "|---|---|---|---|---|"]
    for at, step in enumerate(STEPS):
        gain = f"{times[STEPS[at - 1]] / times[step]:.2f}" if at else ""
        lines.append(row(f"{at + 1}. {step.__doc__}", times[step], gain))
    return "\n".join([*lines, row("cuBLAS", cublas)])


def main():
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
    print(f"{torch.cuda.get_device_name()}, bfloat16, M = N = K = {SIZE}\n\n{table(times, times['cuBLAS'])}")


if __name__ == "__main__":
    main()
