"""The functions of `ir.maths` on float32 and float64, to within a few units in the last place.

No instruction carries a fast-math flag, so LLVM writes `.rn` on each and ptxas contracts none.
"""

from __future__ import annotations

import math

from hopsack.codegen.emit.approximations import flushed_exp2, flushing_reciprocal
from hopsack.codegen.emit.literals import real
from hopsack.codegen.emit.writer import Operand, Writer

_OPCODES = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_PREDICATES = {
    "equal": "oeq",
    "not_equal": "une",
    "less": "olt",
    "less_equal": "ole",
    "greater": "ogt",
    "greater_equal": "oge",
}
_INTRINSICS = {
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("floor", "ceil", "trunc", "sqrt", "fma", "copysign", "maximum", "minimum")},
}
_LEAST_SUBNORMAL = {"float": 2.0**-149, "double": 2.0**-1074}
_NEGLIGIBLE = 2.0**-28
"""The square of a ratio below this is too small to change 1 in float64."""


def apply(w: Writer, function: str, args: list[Operand]) -> Operand:
    x, y = args[0], args[-1]
    match function:
        case _ if function in _OPCODES:
            return w.binary(_OPCODES[function], x, y)
        case _ if function in _PREDICATES:
            return w.compare(_PREDICATES[function], x, y)
        case _ if function in _INTRINSICS:
            return w.intrinsic(_INTRINSICS[function], *args)
        case "negative":
            return w.pure(x.type, f"fneg {x}")
        case "isnan":
            return w.compare("uno", x, x)
        case "isinf" | "isfinite":
            predicate = "oeq" if function == "isinf" else "olt"
            return w.compare(predicate, w.intrinsic("fabs", x), real(math.inf, x.type))
        case "signbit":
            return w.compare("slt", _bits(w, x), 0)
        case "sign":
            zero, unit = real(0, x.type), w.intrinsic("copysign", real(1, x.type), x)
            return w.select(w.compare("one", x, zero), unit, w.intrinsic("fabs", x))
        case "rsqrt" if x.type == "float":  # good to 2 units in the last place
            return w.pure_ptx(x.type, "rsqrt.approx.f32 $0, $1;", x)
        case "flushed_exp2":
            return flushed_exp2(w, x)
        case "sigmoid":
            return _sigmoid(w, x)
        case "hypot" if x.type == "double":
            return _hypot(w, x, y)
        case "nextafter":
            return _nextafter(w, x, y)
        case "floor_divide":
            return _floor_divide(w, x, y)
        case "remainder":
            return _remainder(w, x, y)
        case _:
            return _libdevice(w, function, *args)


def _hypot(w: Writer, x: Operand, y: Operand) -> Operand:
    """`hypot` of doubles, which is the larger one if the other is negligible.

    libdevice rounds the largest double up to infinity, even beside a number too small to matter.
    """
    sizes = w.intrinsic("fabs", x), w.intrinsic("fabs", y)
    larger, smaller = w.intrinsic("maximum", *sizes), w.intrinsic("minimum", *sizes)
    negligible = w.compare("olt", smaller, w.binary("fmul", larger, real(_NEGLIGIBLE, x.type)))
    return w.select(negligible, larger, _libdevice(w, "hypot", x, y))


def _libdevice(w: Writer, function: str, *args: Operand) -> Operand:
    name = f"__nv_{function}{'f' if args[0].type == 'float' else ''}"
    w.libdevice.add(name)
    return w.call(args[0].type, name, *args)


def _bits(w: Writer, x: Operand) -> Operand:
    return w.convert("bitcast", x, "i32" if x.type == "float" else "i64")


def _sigmoid(w: Writer, x: Operand) -> Operand:
    """The sigmoid, made from `exp(-|x|)`, which cannot overflow, so that the smallest results are right."""
    one = real(1, x.type)
    small = _libdevice(w, "exp", w.pure(x.type, f"fneg {w.intrinsic('fabs', x)}"))
    numerator = w.select(w.compare("olt", x, real(0, x.type)), small, one)
    denominator = w.binary("fadd", one, small)
    if x.type == "double":
        return w.binary("fdiv", numerator, denominator)
    # A division branches for extreme divisors, which stalls an epilogue. This one lies between 1 and 2.
    inverse = flushing_reciprocal(w, denominator)
    quotient = w.binary("fmul", numerator, inverse)
    rest = w.intrinsic("fma", w.pure(x.type, f"fneg {denominator}"), quotient, numerator)
    return w.intrinsic("fma", rest, inverse, quotient)


def _nextafter(w: Writer, x: Operand, y: Operand) -> Operand:
    zero, bits = real(0, x.type), _bits(w, x)
    outwards = w.binary("xor", w.compare("olt", x, y), w.compare("olt", x, zero))
    stepped = w.select(outwards, w.binary("add", bits, 1), w.binary("sub", bits, 1))
    least = w.intrinsic("copysign", real(_LEAST_SUBNORMAL[x.type], x.type), y)
    result = w.select(w.compare("oeq", x, zero), least, w.convert("bitcast", stepped, x.type))
    result = w.select(w.compare("oeq", x, y), y, result)
    return w.select(w.compare("uno", x, y), real(math.nan, x.type), result)


def _truncated_remainder(w: Writer, x: Operand, y: Operand) -> tuple[Operand, Operand]:
    """C's `fmod`, and whether its quotient lies above the floor."""
    zero, remainder = real(0, x.type), _libdevice(w, "fmod", x, y)
    signs_differ = w.binary("xor", w.compare("olt", y, zero), w.compare("olt", remainder, zero))
    return remainder, w.binary("and", w.compare("one", remainder, zero), signs_differ)


def _remainder(w: Writer, x: Operand, y: Operand) -> Operand:
    remainder, rounded_up = _truncated_remainder(w, x, y)
    return w.intrinsic("copysign", w.select(rounded_up, w.binary("fadd", remainder, y), remainder), y)


def _floor_divide(w: Writer, x: Operand, y: Operand) -> Operand:
    """NumPy's floor division, which agrees with `remainder`. A plain `floor(x / y)` would not."""
    zero, half, one = (real(number, x.type) for number in (0, 0.5, 1))
    remainder, rounded_up = _truncated_remainder(w, x, y)
    near = w.binary("fdiv", w.binary("fsub", x, remainder), y)
    near = w.select(rounded_up, w.binary("fsub", near, one), near)
    whole = w.intrinsic("floor", near)
    whole = w.select(
        w.compare("ogt", w.binary("fsub", near, whole), half), w.binary("fadd", whole, one), whole
    )
    ratio = w.binary("fdiv", x, y)
    whole = w.select(w.compare("oeq", near, zero), w.intrinsic("copysign", zero, ratio), whole)
    return w.select(w.compare("oeq", y, zero), ratio, whole)
