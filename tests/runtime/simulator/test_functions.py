"""The corners of `ir.maths` where NumPy alone would give something else."""

import math

import numpy as np
import pytest

from hopsack.ir.dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    uint64,
)
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import THREAD, Call
from tests.support.simulated import pointer, run

INF, NAN = math.inf, math.nan


def applied(function, dtype, result, *arguments):
    b = KernelBuilder("apply", block=1)
    x, y = np.array(arguments, dtype.numpy), np.zeros(1, result.numpy)
    values = tuple(b.load(pointer(b, "x", dtype), i) for i in range(len(x)))
    b.store(pointer(b, "y", result), THREAD, Call(result, 1, function, values))
    run(b, x=x, y=y)
    return y.item()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "target", "value", "expected"),
    [
        (float32, float8_e4m3fn, 1e6, 448.0),
        (float32, float8_e5m2, -INF, -57344.0),
        (float16, float8_e4m3fn, NAN, NAN),
        (float32, float16, 1e6, INF),
        (float32, int8, -300.7, -128),
        (float32, int32, NAN, 0),
        (float64, int64, 2.0**63, 2**63 - 1),
        (float32, uint64, -1.5, 0),
        (int32, int8, 257, 1),
        # Each lies just above a tie, and would be rounded down by way of a wider float.
        (float64, bfloat16, 1 + 2**-8 + 2**-40, 1 + 2**-7),
        (float64, float8_e4m3fn, 1 + 2**-4 + 2**-40, 1 + 2**-3),
        (int32, bfloat16, 2**30 + 2**22 + 1, 2.0**30 + 2**23),
        (int64, bfloat16, -(2**62) - 2**54 - 1, -(2.0**62) - 2**55),
    ],
)
def test_casts_saturate_and_round_once(source, target, value, expected):
    np.testing.assert_equal(applied("cast", source, target, value), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "dtype", "arguments", "expected"),
    [
        ("fma", float32, (1 + 2**-12, 1 + 2**-12, 2**-60), 1 + 2**-11 + 2**-23),
        ("fma", float64, (1 + 2**-30, 1 - 2**-30, -1), -(2.0**-60)),
        ("fma", float64, (1e200, 1e200, -INF), -INF),
        ("fma", float64, (1e200, -1e200, 1), -INF),
        ("floor_divide", int32, (7, 0), 0),
        ("floor_divide", int32, (-(2**31), -1), -(2**31)),
        ("remainder", int32, (-7, 3), 2),
        ("unsigned_divide", int32, (-2, 2), 2**31 - 1),
        ("bitwise_left_shift", int32, (1, 32), 0),
        ("bitwise_right_shift", int32, (-8, -1), -1),
        ("pow", int32, (2, -1), 0),
        ("pow", int32, (-1, -3), -1),
        ("pow", float32, (-INF, 0.5), INF),
        ("sigmoid", float64, (-720.0,), math.exp(-720)),
        ("rsqrt", float32, (-0.0,), -INF),
        ("round", float32, (2.5,), 2.0),
        *[("exp2", float32, (power,), 2.0**power) for power in (-149, -126, 0, 126, 127)],
    ],
)
def test_functions_at_their_corners(function, dtype, arguments, expected):
    np.testing.assert_equal(applied(function, dtype, dtype, *arguments), expected)
