"""The scalar functions that fusion graphs and kernels are made of.

Each behaves as the function of that name in the Python array API standard, and as NumPy does for
NaN, infinities and signed zeros. All arguments have one type, never a narrow float, except:

- `where` takes a bool and then two values of any one type;
- `cast` and `bitcast` go from any type to the type of the result. Casts round to nearest even, once.
  Those to fp8 and from float to integer saturate (NaN stays NaN, or becomes 0); those between
  integers wrap; those to bool compare with zero.

Integer arithmetic wraps. `floor_divide` and `remainder` floor, and give 0 for an integer divisor
of 0. A shift by the width or more, or by a negative count, gives 0 (or -1, for a negative number
shifted right). An integer `pow` with a negative exponent gives 0, unless the base is 1 or -1.
Products and sums are never contracted: only `fma` rounds once.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hopsack.ir.dtypes import DType

_FLOAT = frozenset({"float"})
_INTEGER = frozenset({"int", "uint"})
_NUMBER = _FLOAT | _INTEGER
_BITS = _INTEGER | {"bool"}
_ANY = _NUMBER | {"bool"}


@dataclass(frozen=True)
class Function:
    arity: int
    kinds: frozenset[str]
    """The `DType.kind`s that its arguments may have."""
    gives_bool: bool = False


def _each(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS: dict[str, Function] = {
    **_each("cast bitcast", Function(1, _ANY)),
    **_each("negative abs sign", Function(1, _NUMBER)),
    **_each("floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log1p log2 log10", Function(1, _FLOAT)),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", Function(1, _FLOAT)),
    **_each("erf erfc sigmoid", Function(1, _FLOAT)),
    # For float32: good to two units in the last place, but zero where the result would be subnormal.
    **_each("flushed_exp2", Function(1, _FLOAT)),
    **_each("isnan isinf isfinite signbit", Function(1, _FLOAT, gives_bool=True)),
    **_each("bitwise_invert", Function(1, _BITS)),
    **_each("add subtract multiply floor_divide remainder pow", Function(2, _NUMBER)),
    **_each("divide atan2 hypot copysign nextafter", Function(2, _FLOAT)),
    **_each("maximum minimum", Function(2, _ANY)),
    **_each("bitwise_and bitwise_or bitwise_xor", Function(2, _BITS)),
    **_each("bitwise_left_shift bitwise_right_shift", Function(2, _INTEGER)),
    # For indices: the arguments are read as unsigned, and a divisor of 0 leaves the result undefined.
    **_each("unsigned_divide unsigned_remainder", Function(2, _INTEGER)),
    **_each("equal not_equal less less_equal greater greater_equal", Function(2, _ANY, gives_bool=True)),
    **_each("fma", Function(3, _NUMBER)),
    **_each("where", Function(3, _ANY)),
}

WORD_FUNCTIONS = ("byte_permute", "and_xor")
"""Functions of three uint32s that only kernel IR has: `prmt` with no sign replicated, and `a & b ^ c`."""
PAIR_FUNCTIONS = ("add", "subtract", "multiply")
"""Kernel IR also applies these to an even number of 16-bit floats. They round once, as float32's would."""

REDUCERS = ("add", "multiply", "maximum", "minimum")
"""The functions that a reduction may fold with. On bools, the last two are `any` and `all`."""


def identity(reducer: str, dtype: DType) -> bool | int | float:
    """The result of folding no elements."""
    if reducer in ("add", "multiply"):
        return int(reducer == "multiply")
    lowest = reducer == "maximum"
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return int(limits.min if lowest else limits.max)
    return (-np.inf if lowest else np.inf) if dtype.is_float else not lowest
