"""Every function of `ir.maths`, on both devices, against NumPy or Python's exact numbers."""

import itertools
import math
import operator
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from hopsack.codegen.emit.approximations import APPROXIMATIONS
from hopsack.ir.dtypes import DTYPES, bool_, float32, float64
from hopsack.ir.kernel.values import call
from hopsack.ir.maths import FUNCTIONS
from tests.support.assembled import elementwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
ULPS = 6
"""CUDA documents at most 5 for these functions, and the reference is itself rounded."""


def sigmoid(x):
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


ROUNDED = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "sigmoid": sigmoid,
    "flushed_exp2": lambda x: np.where(x < -126, 0, np.exp2(x)),
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "pow")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}


def functions_for(dtype, *arities):
    names = (name for name, f in FUNCTIONS.items() if f.arity in arities and dtype.kind in f.kinds)
    return [name for name in names if name not in ("cast", "bitcast", "where")]


def applied(name, *args):
    return call(name, *args[: FUNCTIONS[name].arity])


def special_floats(dtype):
    info = np.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny / 4, info.tiny, 1e-9, 0.1, 0.5, 1 - info.epsneg, 1, 1.5, 2]
    sizes += [2.5, 3, 7.25, 20, 88, 100, 1e6, 1e20, info.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype.numpy)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def faults(got, expected, allowed, *inputs, signed_zeros=True):
    """The first few elements that are off by more than `allowed`, or differ in being special."""
    wide, rounded = got.astype(np.float64), expected.astype(got.dtype)
    right = (got == rounded) | (abs(wide - expected) <= allowed) & np.isfinite(rounded)
    if signed_zeros:
        right &= (got != 0) | (np.signbit(wide) == np.signbit(expected.astype(np.float64)))
    right |= np.isnan(wide) & (expected != expected)
    return [([x[i] for x in inputs], got[i], expected[i]) for i in np.flatnonzero(~right)[:4]]


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_float_functions_follow_numpy(device, dtype):
    random = np.random.default_rng(0).normal(0, 3, (2, 300)).astype(dtype.numpy)
    x, y = np.concatenate([all_pairs(special_floats(dtype)), random], axis=1)
    names = [name for name in functions_for(dtype, 1, 2) if dtype is float32 or name != "flushed_exp2"]
    wrong = {}
    for name, got in elementwise(device, {n: partial(applied, n) for n in names}, x, y, vector=1).items():
        args, allowed = (x, y)[: FUNCTIONS[name].arity], 0
        if name in ROUNDED:
            expected = ROUNDED[name](*(arg.astype(np.float64) for arg in args))
            allowed = ULPS * np.spacing(np.minimum(abs(expected), np.finfo(x.dtype).max / 2).astype(x.dtype))
        else:
            expected = getattr(np, name)(*args)
        wrong[name] = faults(got, expected, allowed, *args, signed_zeros=name not in ("maximum", "minimum"))
    assert {name: found for name, found in wrong.items() if found} == {}


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_only_fma_rounds_once(device, dtype):
    x, y = np.random.default_rng(1).normal(size=(2, 200)).astype(dtype.numpy)
    z = -(x * y)
    results = elementwise(device, {"fma": partial(call, "fma"), "apart": lambda x, y, z: x * y + z}, x, y, z)
    exact = [
        float(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)))
        for a, b, c in zip(x, y, z, strict=True)
    ]
    assert np.any(exact)
    assert results["fma"].tolist() == exact
    assert not results["apart"].any()


def test_fast_functions_keep_16_bits_and_special_values(device):
    rng = np.random.default_rng(2)
    spread = [rng.uniform(-limit, limit, 2000) for limit in (0.2, 1, 10, 88, 150)]
    spread = np.concatenate([*spread, 2.0 ** rng.uniform(-149, 127, 2000)]).astype(np.float32)
    x, y = np.concatenate([all_pairs(special_floats(float32)), [spread, rng.permutation(spread)]], axis=1)

    def fast(name, *args):
        return call(name, *args[: FUNCTIONS[name].arity], fast=True)

    functions = {name: partial(fast, name) for name in [*APPROXIMATIONS, "rsqrt", "log"]}
    wrong, least = {}, float(np.finfo(np.float32).smallest_subnormal)
    for name, got in elementwise(device, functions, x, y).items():
        args = [arg.astype(np.float64) for arg in (x, y)[: FUNCTIONS[name].arity]]
        expected = (ROUNDED.get(name) or getattr(np, name))(*args)
        allowed = abs(expected) * 2.0**-16 + 2 * least * (expected != 0)
        wrong[name] = faults(got, expected, allowed, *args)
    assert {name: found for name, found in wrong.items() if found} == {}


def exact_integer_functions(bits):
    def power(a, b):
        return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0

    return {
        "negative": operator.neg,
        "abs": abs,
        "sign": lambda a: (a > 0) - (a < 0),
        "bitwise_invert": operator.invert,
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "fma": lambda a, b, c: a * b + c,
        "floor_divide": lambda a, b: a // b if b else 0,
        "remainder": lambda a, b: a % b if b else 0,
        "unsigned_divide": lambda a, b: a % 2**bits // (b % 2**bits) if b else None,
        "unsigned_remainder": lambda a, b: a % 2**bits % (b % 2**bits) if b else None,
        "pow": power,
        "maximum": max,
        "minimum": min,
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_left_shift": lambda a, b: a << (b if 0 <= b < bits else bits),
        "bitwise_right_shift": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "equal": operator.eq,
        "not_equal": operator.ne,
        "less": operator.lt,
        "less_equal": operator.le,
        "greater": operator.gt,
        "greater_equal": operator.ge,
    }


def special_integers(dtype):
    info = np.iinfo(dtype.numpy)
    numbers = [info.min, info.min + 1, -8, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100]
    return sorted({n for n in [*numbers, info.max // 2 + 1, info.max - 1, info.max] if n >= info.min})


def wrong_integers(name, dtype, got, rows):
    function, arity = exact_integer_functions(dtype.bits)[name], FUNCTIONS[name].arity
    found = ((row, value, function(*row[:arity])) for row, value in zip(rows, got.tolist(), strict=True))
    return [each for each in found if each[2] is not None and (each[1] - each[2]) % 2**dtype.bits][:4]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_functions_wrap_and_are_defined_everywhere(device, dtype):
    rows = [(a, b, a) for a, b in itertools.product(special_integers(dtype), repeat=2)]
    functions = {name: partial(applied, name) for name in functions_for(dtype, 1, 2, 3)}
    results = elementwise(device, functions, *np.array(rows, dtype.numpy).T)
    wrong = {name: wrong_integers(name, dtype, got, rows) for name, got in results.items()}
    assert {name: found for name, found in wrong.items() if found} == {}


@pytest.mark.parametrize("dtype", [DTYPES[name] for name in ("int8", "uint16", "int32", "int64")], ids=str)
def test_constant_operands_give_the_same_as_variable_ones(device, dtype):
    """The emitter takes short cuts with constants, and moves them across sums."""
    names = [
        "subtract",
        "multiply",
        "floor_divide",
        "remainder",
        "pow",
        "bitwise_left_shift",
        "bitwise_right_shift",
    ]
    constants = [0, 1, 3, 4, dtype.bits, -1 if dtype.kind == "int" else 2**dtype.bits - 1]

    def shifted(name, number, x):
        return call(name, x + 5, number)

    functions = {pair: partial(shifted, *pair) for pair in itertools.product(names, constants)}
    x = np.array(special_integers(dtype), dtype.numpy)
    wrong = {
        (name, number): wrong_integers(name, dtype, got, [(a, number) for a in (x + 5).tolist()])
        for (name, number), got in elementwise(device, functions, x).items()
    }
    assert {name: found for name, found in wrong.items() if found} == {}


def test_bool_functions_order_false_before_true(device):
    x, y = all_pairs(np.array([False, True]))
    functions = {name: partial(applied, name) for name in functions_for(bool_, 1, 2)}
    for name, got in elementwise(device, functions, x, y, vector=4).items():
        assert got.tolist() == getattr(np, name)(*(x, y)[: FUNCTIONS[name].arity]).tolist(), name
