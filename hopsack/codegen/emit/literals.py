"""Python numbers as LLVM literals, rounded as a cast would round them."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np

from hopsack.codegen.emit.elements import llvm_type
from hopsack.codegen.emit.writer import Operand, integer
from hopsack.ir.dtypes import DType, bfloat16, bool_, float8_e4m3fn, float8_e5m2, float16
from hopsack.ir.kernel.values import Number


class _Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int
    overflow: int
    """The bits that too large a number becomes: infinity, or for fp8 the largest finite number."""


_FORMATS = {
    float16: _Format(10, -14, 0x7C00),
    bfloat16: _Format(7, -126, 0x7F80),
    float8_e4m3fn: _Format(3, -6, 0x7E),
    float8_e5m2: _Format(2, -14, 0x7B),
}


def literal(number: Number, dtype: DType) -> Operand:
    type = llvm_type(dtype)
    if dtype is bool_:
        return Operand(type, "true" if number else "false")
    if dtype.is_narrow:
        return integer(_narrow_bits(float(number), dtype), type)
    if dtype.is_float:
        return real(float(number), type)
    if isinstance(number, float):
        limits = np.iinfo(dtype.numpy)
        number = 0 if math.isnan(number) else min(max(number, int(limits.min)), int(limits.max))
    return integer(int(number), type)


def real(number: float, type: str = "float") -> Operand:
    if type == "float":
        with np.errstate(over="ignore", under="ignore"):
            number = float(np.float32(number))
    return Operand(type, "0x" + struct.pack(">d", number).hex().upper())


def _narrow_bits(number: float, dtype: DType) -> int:
    mantissa_bits, least_exponent, overflow = _FORMATS[dtype]
    sign_bit = 1 << (dtype.bits - 1)
    if math.isnan(number):
        return sign_bit - 1
    sign = sign_bit if math.copysign(1, number) < 0 else 0
    if math.isinf(number):
        return sign | overflow
    exponent = math.frexp(max(abs(number), 2.0**least_exponent))[1] - 1
    # The leading one of a normal number, and any carry from rounding, add into the exponent's field.
    significand = round(math.ldexp(abs(number), mantissa_bits - exponent))
    return sign | min(((exponent - least_exponent) << mantissa_bits) + significand, overflow)
