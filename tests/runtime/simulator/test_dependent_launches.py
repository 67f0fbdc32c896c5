"""What a dependent launch may do before its wait, given the launches of the program before it."""

from dataclasses import replace

import numpy as np
import pytest

from hopsack.ir.dtypes import int32
from hopsack.ir.errors import SimulationError
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import THREAD
from hopsack.ir.launch import Array, ProgramSpec
from hopsack.runtime.simulator import simulate
from tests.support.simulated import ints, pointer


def copy(source, target, steps="wait signal load store", *, blocks=1, dependent=True):
    """A kernel named "to_<target>", which takes these steps in order."""
    b, value = KernelBuilder(f"to_{target}", block=32), None
    for step in steps.split():
        if step == "load":
            value = b.load(pointer(b, source), THREAD)
        elif step == "store":
            b.store(pointer(b, target), THREAD, value)
        elif step == "add":
            b.atomic(pointer(b, target), THREAD, "add", value)
        else:
            b.add(st.GridDependency("wait" if step == "wait" else "launch_dependents"))
    return b.finish(blocks, dependent=dependent)


def early(source):
    return copy(source, "y", "load wait signal store")


def run(*kernels, in_place=False):
    """Runs a program with inputs x and w, and whichever outputs its kernels write. "a" may overwrite w."""
    written = dict.fromkeys(
        name for k in kernels if k.launch.grid.value for name in st.arrays_written(k.body)
    )
    arrays = {"x": np.arange(32, dtype=np.int32), "w": np.arange(32, dtype=np.int32)}
    arrays |= {name: arrays["w"] if in_place and name == "a" else ints(32) for name in written}
    inputs, outputs = (tuple(Array(x, int32, (index(32),)) for x in names) for names in ("xw", written))
    simulate(st.Module(ProgramSpec(inputs, outputs, tuple(k.launch for k in kernels)), kernels), arrays)
    return arrays["y"]


SKIPPED_COPY = replace(kernel := copy("w", "a"), launch=replace(kernel.launch, copies=("w", "a")))
SAFE = {
    "an input": [copy("x", "a"), early("w")],
    "what the launch before only reads": [copy("x", "a"), early("x")],
    "what an earlier launch wrote": [copy("x", "a"), copy("x", "b"), early("a")],
    "after a launch that is not dependent": [copy("x", "a"), copy("x", "b", dependent=False), early("a")],
    "in a launch that is not dependent": [copy("x", "a"), copy("a", "y", "load store", dependent=False)],
}


@pytest.mark.parametrize("case", SAFE)
def test_a_load_may_come_before_the_wait_if_nothing_can_still_write_its_array(case):
    np.testing.assert_array_equal(run(*SAFE[case]), np.arange(32))


UNSAFE = {
    "the first launch": ([early("w")], "to w .* written by whatever comes before the program"),
    "the first that is not empty": ([copy("x", "y", blocks=0), early("w")], "whatever comes before"),
    "what the launch before writes": ([copy("x", "a"), early("a")], "to a .* written by kernel to_a"),
    "a launch before that is not dependent": ([copy("x", "a", dependent=False), early("a")], "kernel to_a"),
    "an empty launch between": ([copy("x", "a"), copy("x", "y", blocks=0), early("a")], "kernel to_a"),
    "a store": ([copy("x", "a"), copy("w", "y", "load store wait")], "to y .* Only a load may come first"),
    "an atomic": ([copy("x", "y"), copy("w", "y", "load add wait")], "to y .* Only a load may come first"),
    "a signal": ([copy("x", "a"), copy("w", "y", "signal wait load store")], "start while kernel to_a still"),
    "no wait": ([copy("x", "y"), copy("w", "a", "load")], "No thread runs the griddepcontrol wait"),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_anything_else_before_the_wait_is_reported(case):
    kernels, message = UNSAFE[case]
    with pytest.raises(SimulationError, match=message):
        run(*kernels)


@pytest.mark.parametrize(
    ("kernels", "writer"),
    [([copy("x", "a"), early("w")], "to_a"), ([copy("x", "b"), SKIPPED_COPY, early("b")], "to_b")],
    ids=["an output that overwrites the array", "a copy that is skipped"],
)
def test_a_safe_early_load_is_reported_once_an_output_is_an_input(kernels, writer):
    np.testing.assert_array_equal(run(*kernels), np.arange(32))
    with pytest.raises(SimulationError, match=f"written by kernel {writer}"):
        run(*kernels, in_place=True)
