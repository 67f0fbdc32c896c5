"""How the elements of a value lie in registers.

Bools are predicates, and 32-bit and 64-bit elements have a register each. Smaller ones stay where a
load or a conversion left them, as a `Part` of a 32-bit word, so moving them about costs nothing
until they are wanted in another order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from hopsack.codegen.emit.writer import Operand, Writer, integer
from hopsack.ir.dtypes import DType, bfloat16, bool_, float8_e4m3fn, float8_e5m2, float16, uint8

WORD_BYTES = 4
PTX_NAMES = {float16: "f16", bfloat16: "bf16", float8_e4m3fn: "e4m3", float8_e5m2: "e5m2"}
T = TypeVar("T")


class Part(NamedTuple):
    """The element at `position` in a word, counted from the low end. The other bits may be anything."""

    word: Operand
    position: int
    rounded_from: Operand | None = None
    """The float32 that this was cast from: converting it again beside a new partner saves a `prmt`."""


Element: TypeAlias = Operand | Part


def is_packed(dtype: DType) -> bool:
    return dtype.itemsize < WORD_BYTES and dtype is not bool_


def llvm_type(dtype: DType) -> str:
    """The LLVM type of one element by itself. A narrow float is just its bits."""
    if dtype.is_float and not dtype.is_narrow:
        return "float" if dtype.bits == 32 else "double"
    return "i1" if dtype is bool_ else f"i{dtype.bits}"


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def as_part(element: Element) -> Part:
    assert isinstance(element, Part)
    return element


def to_scalar(w: Writer, element: Element, dtype: DType) -> Operand:
    """Takes an element out of its word, as a value of type `llvm_type(dtype)`."""
    if isinstance(element, Operand):
        return element
    shift, type = element.position * dtype.bits, llvm_type(dtype)
    if element.word.literal is not None:
        return integer(element.word.literal >> shift, type)
    return w.convert("trunc", w.binary("lshr", element.word, shift) if shift else element.word, type)


def from_scalar(w: Writer, scalar: Operand, dtype: DType) -> Element:
    if not is_packed(dtype):
        return scalar
    return Part(w.convert("zext", scalar, "i32") if scalar.literal is None else integer(scalar.literal), 0)


def register_count(dtype: DType, width: int) -> int:
    return -(-width * dtype.itemsize // WORD_BYTES) if is_packed(dtype) else width


def to_registers(w: Writer, elements: Sequence[Element], dtype: DType) -> list[Operand]:
    """The fewest registers that hold the elements in order."""
    if not is_packed(dtype):
        return [to_scalar(w, element, dtype) for element in elements]
    parts = [as_part(element) for element in elements]
    return [_pack(w, group, dtype) for group in chunks(parts, WORD_BYTES // dtype.itemsize)]


def from_registers(registers: Sequence[Operand], dtype: DType, width: int) -> list[Element]:
    if not is_packed(dtype):
        return list(registers[:width])
    per_word = WORD_BYTES // dtype.itemsize
    return [Part(registers[i // per_word], i % per_word) for i in range(width)]


def to_words(w: Writer, elements: Sequence[Element], dtype: DType) -> list[Operand]:
    """The elements as memory holds them, in 32-bit words."""
    if dtype is bool_:
        flags = to_registers(w, elements, dtype)
        return to_words(w, [Part(w.convert("zext", flag, "i32"), 0) for flag in flags], uint8)
    registers = to_registers(w, elements, dtype)
    if dtype.itemsize <= WORD_BYTES:
        return [w.convert("bitcast", register, "i32") for register in registers]
    halves = ("mov.b64 {$0, _}, $1;", "mov.b64 {_, $0}, $1;")
    return [w.pure_ptx("i32", half, register) for register in registers for half in halves]


def from_words(w: Writer, words: Sequence[Operand], dtype: DType, width: int) -> list[Element]:
    if dtype is bool_:
        masks = (w.binary("and", words[i // WORD_BYTES], 0xFF << 8 * (i % WORD_BYTES)) for i in range(width))
        return [w.compare("ne", mask, 0) for mask in masks]
    if is_packed(dtype):
        return from_registers(words, dtype, width)
    if dtype.itemsize == WORD_BYTES:
        return [w.convert("bitcast", word, llvm_type(dtype)) for word in words]
    return [w.pure_ptx(llvm_type(dtype), "mov.b64 $0, {$1, $2};", *pair) for pair in chunks(words, 2)]


def permute(w: Writer, low: Operand, high: Operand, sources: Sequence[int]) -> Operand:
    """`prmt`: byte `i` of the result is byte `sources[i]` of the eight in `low` and `high`."""
    selector = sum(source << 4 * i for i, source in enumerate(sources))
    return w.pure_ptx("i32", f"prmt.b32 $0, $1, $2, {selector:#06x};", low, high)


def round_pair(w: Writer, floats: Sequence[Operand], dtype: DType) -> list[Part]:
    """One or two float32s as a narrow float, from a single instruction."""
    name = PTX_NAMES[dtype]
    if dtype.itemsize == 2:
        word = w.pure_ptx("i32", f"cvt.rn.{name}x2.f32 $0, $2, $1;", floats[0], floats[-1])
    else:
        half = w.pure_ptx("i16", f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1;", floats[0], floats[-1])
        word = w.convert("zext", half, "i32")
    return [Part(word, position, source) for position, source in enumerate(floats)]


def _pack(w: Writer, parts: Sequence[Part], dtype: DType) -> Operand:
    """Packs `parts` into one word, starting from its low end."""
    if all(part.word == parts[0].word and part.position == i for i, part in enumerate(parts)):
        return parts[0].word
    if all(part.word.literal is not None for part in parts):
        numbers = (to_scalar(w, part, dtype).literal or 0 for part in parts)
        return integer(sum(number % (1 << dtype.bits) << i * dtype.bits for i, number in enumerate(numbers)))
    floats = [part.rounded_from for part in parts if part.rounded_from is not None]
    if len(floats) == len(parts):
        parts = [part for pair in chunks(floats, 2) for part in round_pair(w, pair, dtype)]
        if len(parts) <= 2:
            return parts[0].word
    words = list(dict.fromkeys(part.word for part in parts))
    if len(words) > 2:
        return permute(w, _pack(w, parts[:2], dtype), _pack(w, parts[2:], dtype), (0, 1, 4, 5))
    starts = [WORD_BYTES * words.index(part.word) + part.position * dtype.itemsize for part in parts]
    return permute(w, words[0], words[-1], [start + i for start in starts for i in range(dtype.itemsize)])
