"""The approximations, run in NumPy on a model of the special function unit at its least accurate."""

import math
import struct

import numpy as np
import pytest

from hopsack.codegen.emit.approximations import APPROXIMATIONS, flushed_exp2
from hopsack.codegen.emit.writer import Operand
from hopsack.ir.graph.accuracy import APPROXIMATED
from hopsack.runtime.simulator.functions import _flushed_exp2

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT32 = np.finfo(np.float32)
EXACT = {
    "exp": np.exp,
    "exp2": np.exp2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


def wide(x):
    if isinstance(x, Operand):
        return np.float64(struct.unpack(">d", bytes.fromhex(x.text.removeprefix("0x")))[0])
    return x.astype(np.float64)


def flushed(x):
    return np.where(abs(x) < FLOAT32.tiny, np.copysign(0, x), x)


class Calculator:
    """Takes a `Writer`'s place. `ex2.approx` is off by 2 units in the last place, and `rcp.approx` by 1."""

    def __init__(self, exp2_error, reciprocal_error):
        self.units = {
            "ex2.approx.ftz.f32": lambda x: np.exp2(x) * (1 + exp2_error * 2.0**-22),
            "rcp.approx.ftz.f32": lambda x: (1 + reciprocal_error * 2.0**-23) / x,
        }

    def pure_ptx(self, type, text, x):
        return flushed(self.units[text.split()[0]](flushed(wide(x)))).astype(np.float32)

    def binary(self, opcode, x, y):
        return {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply}[opcode](wide(x), wide(y)).astype(
            "f"
        )

    def intrinsic(self, name, *args):
        function = {"fma": lambda a, b, c: a * b + c, "fabs": abs, "copysign": np.copysign}[name]
        return function(*map(wide, args)).astype(np.float32)

    def compare(self, predicate, x, y):
        return {"olt": np.less}[predicate](wide(x), wide(y))

    select = staticmethod(np.where)


def test_the_emitter_approximates_what_the_graph_counts_as_approximate():
    assert APPROXIMATIONS.keys() == APPROXIMATED


@pytest.mark.parametrize("name", EXACT)
def test_16_bits_are_kept_and_nothing_is_flushed(name):
    every_bfloat16 = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    spread = np.random.default_rng(0).uniform(-1, 1, 20_000) * [[0.5], [11], [152]]
    x = np.concatenate([every_bfloat16, spread.ravel().astype(np.float32)])
    exact = EXACT[name](wide(x))
    for errors in [(-1, -1), (-1, 1), (1, -1), (1, 1)]:
        got = APPROXIMATIONS[name](Calculator(*errors), x)
        near = abs(got - exact) <= abs(exact) * 2.0**-16 + float(FLOAT32.smallest_subnormal)
        overflows = np.isinf(got) & (exact * (1 + 2.0**-16) > float(FLOAT32.max))
        right = near | overflows | (np.isnan(got) & np.isnan(exact))
        assert x[~right][:4].tolist() == []


def test_flushed_exp2_is_the_bare_instruction_in_the_emitter_and_the_simulator():
    x = np.float32([-np.inf, -150, -126.5, -126, -1e-40, 0, 3, 127, 128, np.inf, np.nan])
    wanted = np.float32([0, 0, 0, 2.0**-126, 1, 1, 8, 2.0**127, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(flushed_exp2(Calculator(0, 0), x), wanted)
    np.testing.assert_array_equal(_flushed_exp2(x), wanted)
