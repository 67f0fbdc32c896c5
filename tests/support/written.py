"""Runs hand-written kernels so that LLVM and ptxas see them too, even without a GPU."""

import inspect

import hopsack as hs


def launch(function, device, *args, grid=1, block=1, debug=False, **options):
    kernel = hs.kernel(getattr(function, "__wrapped__", function), device=device, debug=debug)
    if device == "sim":
        assert kernel.lower(*args, grid=grid, block=block, **options).registers
    kernel(*args, grid=grid, block=block, **options)


def marked_line(function, mark="# here"):
    """The file and line of the comment `mark` in a function."""
    lines, first = inspect.getsourcelines(function)
    return function.__code__.co_filename, first + next(at for at, line in enumerate(lines) if mark in line)
