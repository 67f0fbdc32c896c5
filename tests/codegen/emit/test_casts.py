"""Casts between every two types, and constants of each, against exact rounding."""

import bisect
import math
from functools import cache, partial

import numpy as np
import pytest

from hopsack.ir.dtypes import DTYPES, bfloat16, bool_, float8_e4m3fn, float16, float32, float64
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import Call, Value, call, constant
from hopsack.ir.launch import Scalar
from tests.support.assembled import elementwise, finish_and_run, pointer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_type = pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)


@cache
def magnitudes(dtype):
    """The finite, non-negative numbers of a narrow float, in the order of their bits."""
    values = np.arange(2 ** (dtype.bits - 1), dtype=f"uint{dtype.bits}").view(dtype.numpy).astype(np.float64)
    return values[np.isfinite(values)].tolist()


def round_narrow(number, dtype):
    table = magnitudes(dtype)
    results = [*table, table[-1] if dtype.itemsize == 1 else math.inf]
    below = bisect.bisect_right(table, abs(number)) - 1
    above = table[below + 1] if below + 1 < len(table) else 2 * table[-1] - table[-2]
    middle = (table[below] + above) / 2
    up = abs(number) > middle or (abs(number) == middle and below % 2 == 1)
    return math.copysign(results[below + up], number)


def exact_cast(x, dtype):
    is_float = DTYPES[x.dtype.name].is_float
    x = x.astype(np.float64) if is_float else x
    if dtype.is_narrow:
        numbers = [n if n != n else round_narrow(n, dtype) for n in x.tolist()]
        return np.array(numbers, np.float64).astype(dtype.numpy)
    if dtype.is_integer and is_float:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        return np.array([0 if n != n else int(min(max(n, low), high)) for n in x.tolist()], dtype.numpy)
    return x.astype(dtype.numpy)


def hard_values(dtype):
    if dtype is bool_:
        return np.array([False, True, True, False, True])
    if dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype.numpy)
    noise = (
        np.random.default_rng(0).integers(256, size=100 * dtype.itemsize, dtype=np.uint8).view(dtype.numpy)
    )
    # Just off a tie of bfloat16, by less than float32 can hold: rounding twice gets these wrong.
    near_ties = [
        2**top + odd * 2 ** (top - 8) + by for top in (30, 62) for odd in (1, 3) for by in (-1, 0, 1)
    ]
    if dtype.is_integer:
        info = np.iinfo(dtype.numpy)
        numbers = [0, 1, 17, 449, 465, 2049, 65519, 65520, *near_ties]
        numbers = [info.min, info.max, *numbers, *(-n for n in numbers)]
        return np.concatenate(
            [np.array([n for n in numbers if info.min <= n <= info.max], dtype.numpy), noise]
        )
    numbers = [0, 0.5, 1.5, 2.5, 127.9, 255.5, 448, 464, 61440, 65519.99, 65520, 1e6, 1e39, 1e-40, 1e-300]
    numbers += [*(2.0**n for n in (-134, -25, -17, -10, 15, 31, 32, 63, 64)), math.inf]
    numbers += [
        1 + odd * 2.0**-bits + by for bits in (3, 4, 8, 11) for odd in (1, 3) for by in (-1e-12, 0, 1e-12)
    ]
    numbers = np.array([*numbers, *(-float(n) for n in numbers), math.nan]).astype(dtype.numpy)
    return np.concatenate([numbers, noise])


def texts(array):
    """Elements in a form in which NaN equals NaN, and the zeros differ."""
    return list(
        map(repr, (array.astype(np.float64) if DTYPES[array.dtype.name].is_float else array).tolist())
    )


@each_type
def test_casts_round_once_and_saturate(device, dtype):
    x = hard_values(dtype)
    casts = {target: partial(Value.astype, dtype=target) for target in DTYPES.values()}
    wrong = {}
    for target, got in elementwise(device, casts, x).items():
        expected = x if target is dtype else exact_cast(x, target)
        rows = zip(texts(x), texts(got), texts(expected), strict=True)
        wrong[target] = [row for row in rows if row[1] != row[2]][:4]
    assert {target: rows for target, rows in wrong.items() if rows} == {}


def test_the_reference_agrees_with_known_answers():
    nan = np.array([0x7FFF8C22], np.uint32).view(np.float32)
    assert texts(exact_cast(nan, bfloat16)) == ["nan"]
    assert texts(exact_cast(np.array([1e6, -np.inf]), float8_e4m3fn)) == ["448.0", "-448.0"]
    x = hard_values(float32)
    assert texts(exact_cast(x, float16)) == texts(x.astype(np.float16))


def test_a_nan_with_a_full_mantissa_stays_nan(device):
    nan = np.array([0x7FFF8C22, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    narrow = {dtype: partial(Value.astype, dtype=dtype) for dtype in DTYPES.values() if dtype.is_narrow}
    for got in elementwise(device, narrow, nan).values():
        assert texts(got) == ["nan"] * 3


@each_type
def test_where_and_bitcast_keep_every_bit(device, dtype):
    x = hard_values(dtype)
    y, flags = np.roll(x, 1), np.random.default_rng(1).random(len(x)) < 0.5
    raw = DTYPES[f"uint{dtype.bits}"]
    functions = {
        "where": lambda flags, x, y: call("where", flags, x, y),
        "bits": lambda flags, x, y: Call(raw, x.width, "bitcast", (x,)),
    }
    results = elementwise(device, functions, flags, x, y, vector=16 // max(dtype.itemsize, 2))
    assert results["bits"].tolist() == x.view(raw.numpy).tolist()
    assert results["where"].tobytes() == np.where(flags, x.view(raw.numpy), y.view(raw.numpy)).tobytes()


def test_constants_round_as_casts_do(device):
    numbers = hard_values(float64)[:96]
    b, outputs = KernelBuilder("constants", block=1), {}
    for dtype in (dtype for dtype in DTYPES.values() if dtype.is_float):
        out = outputs[dtype.name] = np.zeros(len(numbers), dtype.numpy)
        offsets = constant(DTYPES["int32"], *range(0, len(numbers), 2))
        b.store(pointer(b, dtype.name, out), offsets, constant(dtype, *numbers.tolist()), vector=2)
    finish_and_run(b, device, **outputs)
    for name, out in outputs.items():
        assert texts(out) == texts(exact_cast(numbers, DTYPES[name])), name


def test_scalars_of_every_type_arrive(device):
    b, outputs, scalars = KernelBuilder("scalars", block=1), {}, {}
    for name, dtype in DTYPES.items():
        scalars[f"{name}_in"] = {"bool": True, "int": -100, "uint": 200, "float": -1.5}[dtype.kind]
        out = outputs[name] = np.zeros(1, dtype.numpy)
        b.store(pointer(b, name, out), 0, b.parameter(Scalar(f"{name}_in", dtype)))
    finish_and_run(b, device, scalars=scalars, **outputs)
    assert [float(out[0]) for out in outputs.values()] == list(scalars.values())
