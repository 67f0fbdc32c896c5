"""Conversions between element types, with the rounding and saturation that `ir.maths` states."""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.codegen.emit.elements import (
    PTX_NAMES,
    Element,
    Part,
    as_part,
    chunks,
    from_scalar,
    from_words,
    is_packed,
    llvm_type,
    permute,
    round_pair,
    to_scalar,
    to_words,
)
from hopsack.codegen.emit.literals import literal, real
from hopsack.codegen.emit.writer import Operand, Writer, integer, mangled
from hopsack.ir.dtypes import DType, bfloat16, bool_, float16, float32, float64, int8, uint8

_SIGN_BITS = 0x80808080
"""Flipping these adds 128 to each int8 of a word, which makes it a uint8."""
_FLOAT32_2_23, _FLOAT16_1024, _BFLOAT16_128 = 0x4B000000, 0x6400, 0x4300
"""The bits of the power of two, in each type, whose last place is worth 1."""
_BOTH_HALVES = 0x10001
"""Multiplying 16 bits by this repeats them in both halves of a word."""
_A_AND_B_XOR_C = 0xF0 & 0xCC ^ 0xAA
"""The truth table of `a & b ^ c`, formed as the PTX manual says under `lop3`."""


def cast(w: Writer, elements: Sequence[Element], source: DType, target: DType) -> list[Element]:
    if source is target:
        return list(elements)
    if source.is_narrow and source.itemsize == 1:
        return cast(w, [_fp8_to_float16(w, as_part(each), source) for each in elements], float16, target)
    if source.is_narrow:
        return cast(w, [_widen(w, as_part(each), source) for each in elements], float32, target)
    if (source, target) in ((int8, bfloat16), (int8, float16), (uint8, float16)):
        pairs = chunks([as_part(each) for each in elements], 2)
        return [part for pair in pairs for part in _bytes_to_halves(w, pair, source, target)]
    if target.is_narrow:
        floats = [_round_to_odd(w, each, source) for each in elements]
        return [part for pair in chunks(floats, 2) for part in round_pair(w, pair, target)]
    return [from_scalar(w, _convert(w, each, source, target), target) for each in elements]


def bitcast(w: Writer, elements: Sequence[Element], source: DType, target: DType) -> list[Element]:
    if source.itemsize != target.itemsize:
        count = len(elements) * source.itemsize // target.itemsize
        return from_words(w, to_words(w, elements, source), target, count)
    if source is bool_:
        return bitcast(w, cast(w, elements, bool_, uint8), uint8, target)
    if not is_packed(source):
        return [w.convert("bitcast", to_scalar(w, each, source), llvm_type(target)) for each in elements]
    parts: list[Element] = [as_part(each)._replace(rounded_from=None) for each in elements]
    return cast(w, parts, uint8, bool_) if target is bool_ else parts


def and_xor(w: Writer, a: Operand, b: Operand, c: Operand) -> Operand:
    """`a & b ^ c` in one instruction. Left to itself, ptxas takes two if both `b` and `c` are numbers."""
    return w.pure_ptx("i32", f"lop3.b32 $0, $1, $2, $3, {_A_AND_B_XOR_C:#x};", a, b, c)


def _convert(w: Writer, element: Element, source: DType, target: DType) -> Operand:
    """A cast in which neither type is a narrow float."""
    if source in (int8, uint8) and target is float32:
        return _byte_to_float32(w, as_part(element), source)
    x, type = to_scalar(w, element, source), llvm_type(target)
    if target is bool_:
        return w.compare("une" if source.is_float else "ne", x, literal(0, source))
    if source.is_float and target.is_float:
        return w.convert("fpext" if target is float64 else "fptrunc", x, type)
    if source.is_float:
        opcode = "fptosi" if target.kind == "int" else "fptoui"
        return w.call(type, f"llvm.{opcode}.sat.{type}.{mangled(x.type)}", x)
    if target.is_float:
        return w.convert("sitofp" if source.kind == "int" else "uitofp", x, type)
    if x.literal is not None and source.kind == "int":
        return integer(x.literal, type)
    return w.resize(x, type, signed=source.kind == "int")


def _round_to_odd(w: Writer, element: Element, source: DType) -> Operand:
    """A float32 that rounds to any narrower float just as the element itself would.

    Truncating, and setting the last bit if anything was lost, keeps a near tie from becoming a tie.
    """
    if source is float32 or source.itemsize < 4:
        return _convert(w, element, source, float32)
    x = to_scalar(w, element, source)
    letter = {"float": "f", "int": "s", "uint": "u"}[source.kind]
    truncated = w.pure_ptx("float", f"cvt.rz.f32.{letter}{source.bits} $0, $1;", x)
    back = w.convert("fpext" if source.is_float else f"fpto{letter}i", truncated, x.type)
    inexact = w.convert("zext", w.compare("one" if source.is_float else "ne", back, x), "i32")
    return w.convert("bitcast", w.binary("or", w.convert("bitcast", truncated, "i32"), inexact), "float")


def _widen(w: Writer, part: Part, source: DType) -> Operand:
    if source is float16:
        return w.convert("fpext", w.convert("bitcast", to_scalar(w, part, source), "half"), "float")
    bits = w.binary("and", part.word, 0xFFFF0000) if part.position else w.binary("shl", part.word, 16)
    return w.convert("bitcast", bits, "float")


def _fp8_to_float16(w: Writer, part: Part, source: DType) -> Part:
    pair = to_scalar(w, Part(part.word, part.position // 2), float16)
    return Part(w.pure_ptx("i32", f"cvt.rn.f16x2.{PTX_NAMES[source]}x2 $0, $1;", pair), part.position % 2)


# `cvt` from an integer runs at an eighth of the rate of an addition. These put the byte into the
# mantissa of a power of two instead, and subtract that power, which is exact.


def _byte_to_float32(w: Writer, part: Part, source: DType) -> Operand:
    word = w.binary("xor", part.word, _SIGN_BITS) if source is int8 else part.word
    biased = w.convert("bitcast", permute(w, word, integer(_FLOAT32_2_23), (part.position, 4, 4, 7)), "float")
    return w.binary("fsub", biased, real(2**23 + 128 * (source is int8)))


def _bytes_to_halves(w: Writer, pair: Sequence[Part], source: DType, target: DType) -> list[Element]:
    first, last = pair[0], pair[-1]
    spread = permute(w, first.word, last.word, (first.position, 0, 4 + last.position, 0))

    def under(exponent: int, mask: int) -> Operand:
        """`spread & mask ^ exponent`, in both halves."""
        return and_xor(w, spread, integer(mask * _BOTH_HALVES), integer(exponent * _BOTH_HALVES))

    if target is bfloat16:  # only seven bits fit: (128 + those) - (128 + the sign bit's weight)
        biased, bias = under(_BFLOAT16_128, 0x7F), under(_BFLOAT16_128, 0x80)
    else:
        exponent = _FLOAT16_1024 + 128 * (source is int8)  # the 128 undoes the sign
        biased, bias = under(exponent, 0xFF), integer(exponent * _BOTH_HALVES)
    word = w.pure_ptx("i32", f"sub.rn.{PTX_NAMES[target]}x2 $0, $1, $2;", biased, bias)
    return from_words(w, [word], target, len(pair))
