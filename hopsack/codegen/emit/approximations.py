"""Branch-free float32 functions for `Call.fast`, built on the special function unit.

Each has a relative error under 2**-16, and is right for NaN, infinities and signed zeros. The unit
flushes subnormals, which a later product could make large again. So it is asked only for normal
numbers, and an ordinary multiplication makes the result. `tanh.approx` gives only 11 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hopsack.codegen.emit.literals import real
from hopsack.codegen.emit.writer import Operand, Writer

_LOG2_E = math.log2(math.e)
_SUBNORMAL_BITS = 24
"""Multiplied by two to this power, every number that does not round to zero becomes normal."""

# A minimax fit of erfc(x) * exp(x * x) as t * P(t), with t = 1 / (1 + _ERFC_SCALE * x). Its relative
# error is 6.5e-7 from 0 up to 9.3, where erfc has become subnormal and so has fewer digits.
_ERFC_SCALE = 0.375
_ERFC = (0.211339586, 0.215687534, 0.166672496, 0.283041873, -0.129570768, 0.387919345, -0.135090698)
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10, -1 / 42))
_TANH_SERIES = (1, -1 / 3)
_ERF_SERIES_LIMIT, _TANH_SERIES_LIMIT = 0.4, 0.08
"""Below these, the terms that each series leaves out are within the error that is allowed."""


def flushed_exp2(w: Writer, x: Operand) -> Operand:
    return w.pure_ptx("float", "ex2.approx.ftz.f32 $0, $1;", x)


def flushing_reciprocal(w: Writer, x: Operand) -> Operand:
    return w.pure_ptx("float", "rcp.approx.ftz.f32 $0, $1;", x)


def _exp2(w: Writer, x: Operand, scale: float = 1) -> Operand:
    """`2 ** (x * scale)`, as the square of its root. That takes two instructions fewer than `ex2.approx`."""
    root = flushed_exp2(w, w.binary("fmul", x, real(scale / 2)))
    return w.binary("fmul", root, root)


def _sigmoid(w: Writer, x: Operand) -> Operand:
    """`small / (small + small * exp(-x))`, whose denominator stays finite until the result is zero."""
    small = real(2.0**-_SUBNORMAL_BITS)
    power = flushed_exp2(w, w.intrinsic("fma", x, real(-_LOG2_E), real(-_SUBNORMAL_BITS)))
    return w.binary("fmul", flushing_reciprocal(w, w.binary("fadd", power, small)), small)


def _tanh(w: Writer, x: Operand) -> Operand:
    """`1 - 2 / (1 + exp(2 x))`, in which whatever is flushed would have been added to 1."""
    power = flushed_exp2(w, w.binary("fmul", x, real(2 * _LOG2_E)))
    far = w.intrinsic("fma", flushing_reciprocal(w, w.binary("fadd", power, real(1))), real(-2), real(1))
    return _series_near_zero(w, x, _TANH_SERIES, _TANH_SERIES_LIMIT, far)


def _erfc_of_magnitude(w: Writer, x: Operand) -> Operand:
    t = flushing_reciprocal(w, w.intrinsic("fma", w.intrinsic("fabs", x), real(_ERFC_SCALE), real(1)))
    scaled = w.binary("fmul", t, _polynomial(w, t, _ERFC))
    return w.binary("fmul", scaled, _exp2(w, w.binary("fmul", x, x), -_LOG2_E))


def _erfc(w: Writer, x: Operand) -> Operand:
    tail = _erfc_of_magnitude(w, x)
    return w.select(w.compare("olt", x, real(0)), w.binary("fsub", real(2), tail), tail)


def _erf(w: Writer, x: Operand) -> Operand:
    far = w.intrinsic("copysign", w.binary("fsub", real(1), _erfc_of_magnitude(w, x)), x)
    return _series_near_zero(w, x, _ERF_SERIES, _ERF_SERIES_LIMIT, far)


def _series_near_zero(w: Writer, x: Operand, series: Sequence[float], limit: float, far: Operand) -> Operand:
    """Gives `far`, except below `limit`, where its subtraction would cancel and an odd `series` is used."""
    near = w.binary("fmul", x, _polynomial(w, w.binary("fmul", x, x), series))
    return w.select(w.compare("olt", w.intrinsic("fabs", x), real(limit)), near, far)


def _polynomial(w: Writer, x: Operand, coefficients: Sequence[float]) -> Operand:
    result = real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = w.intrinsic("fma", result, x, real(coefficient))
    return result


APPROXIMATIONS: dict[str, Callable[..., Operand]] = {
    "exp": lambda w, x: _exp2(w, x, _LOG2_E),
    "exp2": _exp2,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "sqrt": lambda w, x: w.pure_ptx("float", "sqrt.approx.f32 $0, $1;", x),
    # Unlike a product with `rcp.approx`, this holds for the largest and smallest divisors too.
    "divide": lambda w, x, y: w.pure_ptx("float", "div.full.f32 $0, $1, $2;", x, y),
}
