"""The functions of `ir.maths`, on NumPy arrays. Callers silence NumPy's floating-point warnings."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from hopsack.ir.dtypes import DType, float8_e4m3fn, float8_e5m2
from hopsack.runtime.simulator.bitsets import Array

_LARGEST = {float8_e4m3fn: 448.0, float8_e5m2: 57344.0}
"""The largest finite number of each fp8 type, at which a cast saturates."""
_FLOAT64_DIGITS = 53
_LOST_BITS = 64 - _FLOAT64_DIGITS
"""How many low bits of a 64-bit integer a float64 may have no room for."""


def implementation(function: str, argument: DType, result: DType) -> Callable[..., Array]:
    if function == "cast":
        return partial(cast, source=argument, target=result)
    if function == "bitcast" and argument.itemsize != result.itemsize:  # a thread's elements are a column
        return lambda x: np.ascontiguousarray(x.T).view(result.numpy).T
    if function == "bitcast":
        return lambda x: x.view(np.uint8) != 0 if result.kind == "bool" else x.view(result.numpy)
    if function in _OWN:
        return _OWN[function]
    same_in_numpy: Callable[..., Array] = getattr(np, function)
    return same_in_numpy


def cast(x: Array, source: DType, target: DType) -> Array:
    if source.is_narrow:
        x = x.astype(np.float32)
    if target.is_integer and source.is_float:
        return _saturate(x, target)
    if target.is_narrow:
        if x.dtype != np.float32:
            x = _float32_to_odd(_float64_to_odd(x))
        if target in _LARGEST:
            x = np.clip(x, -_LARGEST[target], _LARGEST[target])
    return x.astype(target.numpy)


def _saturate(x: Array, target: DType) -> Array:
    limits = np.iinfo(target.numpy)
    x = np.maximum(np.where(np.isnan(x), 0, x).astype(np.float64), float(limits.min))
    too_large = x >= float(limits.max + 1)
    return np.where(too_large, target.numpy.type(limits.max), np.where(too_large, 0, x).astype(target.numpy))


# Rounding to odd keeps the trace of what was lost in the last bit, so that a later rounding to a
# narrower type gives what a single rounding would have.


def _float64_to_odd(x: Array) -> Array:
    if x.dtype.kind in "iu" and x.itemsize == 8:
        lost = x & (2**_LOST_BITS - 1)
        odd = (x - lost) | ((lost != 0).astype(x.dtype) << _LOST_BITS)
        x = np.where(np.abs(x.astype(np.float64)) >= 2.0**_FLOAT64_DIGITS, odd, x)
    return x.astype(np.float64)


def _float32_to_odd(x: Array) -> Array:
    nearest = x.astype(np.float32)
    return _to_odd(nearest, x - nearest)


def _to_odd(nearest: Array, error: Array) -> Array:
    even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    other = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(even & (error != 0) & np.isfinite(error), other, nearest)


def _fma(a: Array, b: Array, c: Array) -> Array:
    result: Array
    if a.dtype == np.float32:
        product = a.astype(np.float64) * b  # exact
        total = product + c
        part = total - product
        result = _to_odd(total, (product - (total - part)) + (c - part)).astype(np.float32)
    elif a.dtype == np.float64:
        result = np.asarray(np.frompyfunc(_exact_fma, 3, 1)(a, b, c), np.float64)
    else:
        result = a * b + c
    return result


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _pow(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # NumPy takes a square root for a lone exponent of 0.5, which differs at -inf and -0.
        base, exponent = (np.array(x) for x in np.broadcast_arrays(base, exponent))
        return np.asarray(np.power(base.ravel(), exponent.ravel())).reshape(base.shape)
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


_exp2 = _in_float64(np.exp2)
"""On some processors, NumPy's float32 `exp2` of a whole number is not always a power of two."""


def _flushed_exp2(x: Array) -> Array:
    return np.where(x < np.finfo(x.dtype).minexp, 0, _exp2(x))


def _unsigned(function: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")).view(a.dtype)


def _byte_permute(low: Array, high: Array, selector: Array) -> Array:
    both = high.astype(np.uint64) << 32 | low
    picked = [(both >> 8 * (selector >> 4 * at & 7) & 0xFF) << 8 * at for at in range(4)]
    return np.asarray(sum(picked)).astype(np.uint32)


_OWN: dict[str, Callable[..., Array]] = {
    "round": np.rint,
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "erf": _in_float64(np.frompyfunc(math.erf, 1, 1)),
    "erfc": _in_float64(np.frompyfunc(math.erfc, 1, 1)),
    "sigmoid": _in_float64(_sigmoid),
    "exp2": _exp2,
    "flushed_exp2": _flushed_exp2,
    "pow": _pow,
    "fma": _fma,
    "byte_permute": _byte_permute,
    "and_xor": lambda a, b, c: a & b ^ c,
    "unsigned_divide": _unsigned(np.floor_divide),
    "unsigned_remainder": _unsigned(np.remainder),
}
