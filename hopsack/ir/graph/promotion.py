"""The type of a result, from the types of its operands.

The table is PyTorch's where PyTorch has an entry. A *weak* operand is a Python number, or a tensor
that stands for one: it takes the type of the tensor that it meets, unless it is of a higher kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from hopsack.ir.dtypes import DTYPES, DType, bool_, float16, float32, float64, int64
from hopsack.ir.errors import DefinitionError

_KIND_ORDER = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def promote(a: DType, b: DType) -> DType:
    """The type in which tensors of types `a` and `b` meet."""
    if a is b:
        return a
    if _KIND_ORDER[a.kind] != _KIND_ORDER[b.kind]:
        return max(a, b, key=lambda dtype: _KIND_ORDER[dtype.kind])
    if a.kind != b.kind:
        signed, unsigned = (a, b) if a.kind == "int" else (b, a)
        if unsigned.bits == 64:
            raise DefinitionError(f"No type holds both {a} and {b}. Convert one of them with astype.")
        return DTYPES[f"int{max(signed.bits, 2 * unsigned.bits)}"]
    if a.itemsize == b.itemsize:
        return float16 if a.itemsize == 1 else float32
    return a if a.itemsize > b.itemsize else b


def result_type(strong: Sequence[DType], weak: Sequence[DType]) -> DType:
    """The type in which tensors of the `strong` types and numbers of the `weak` types meet."""
    if not strong:
        return reduce(promote, weak)
    dtype = reduce(promote, strong)
    for number in weak:
        if _KIND_ORDER[number.kind] > _KIND_ORDER[dtype.kind]:
            dtype = default_type(number)
    return dtype


def number_type(number: bool | int | float) -> DType:
    """The type that holds a Python number while it is weak."""
    return bool_ if isinstance(number, bool) else int64 if isinstance(number, int) else float64


def default_type(weak: DType) -> DType:
    """The type of a tensor made from a weak number alone."""
    return float32 if weak.is_float else weak
