"""Operations that put tensors side by side: each is one `Concat`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hopsack.ir.graph.nodes import Concat
from hopsack.ir.graph.ops.arguments import as_axis, as_index, as_tensor, as_tuple, describe, mismatch, refusal
from hopsack.ir.graph.ops.creation import full
from hopsack.ir.graph.ops.nodes import common_type, make, promoted
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.ops.shapes import expand_dims, reshape
from hopsack.ir.graph.tensor import Operand, Tensor
from hopsack.ir.index import ZERO, Index, total


@operation
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have; with None, flattened and joined."""
    parts = _tensors(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim)
    _check_shapes(parts, axis)
    shape, dtype = list(parts[0].node.shape), common_type(*parts)
    shape[axis] = total(part.node.shape[axis] for part in parts)
    parts = [promoted(part, dtype) for part in parts if part.node.shape[axis] is not ZERO] or [
        full(shape, 0, dtype=dtype)
    ]
    return parts[0] if len(parts) == 1 else make(Concat(axis), parts, shape, dtype)


@operation
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _tensors(arrays)
    _check_shapes(parts, None)
    axis = as_axis(axis, parts[0].ndim + 1)
    return concat([expand_dims(part, axis) for part in parts], axis=axis)


@operation
def pad(x: Tensor, pad_width: int | Sequence[Any], /, *, constant_values: Operand = 0) -> Tensor:
    """`x` with a border. `pad_width` is a width, a pair (before, after), or one pair for each axis."""
    for axis, widths in enumerate(_widths(pad_width, as_tensor(x).ndim)):
        shape = x.node.shape
        before, after = (
            full((*shape[:axis], width, *shape[axis + 1 :]), constant_values, dtype=x.dtype)
            for width in widths
        )
        if any(widths):
            x = concat([before, x, after], axis=axis)
    return x


def _widths(pad_width: object, rank: int) -> list[tuple[Index, Index]]:
    rows = as_tuple(pad_width)
    pairs = [as_tuple(row) for row in rows] if any(isinstance(row, tuple) for row in rows) else [rows]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise refusal(f"the widths {pad_width} must be an int, a pair, or a pair for each of {rank} axes.")
    widths = [(as_index(pair[0], "a width"), as_index(pair[-1], "a width")) for pair in pairs]
    if any(width.hi < 0 for pair in widths for width in pair):
        raise refusal(f"the widths {pad_width} must not be negative. To cut elements off, use a slice.")
    return widths * rank if len(widths) == 1 else widths


def _tensors(arrays: object) -> list[Tensor]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise refusal(f"expected a list or tuple of one or more tensors, but got {describe(arrays)}.")
    return [as_tensor(array) for array in arrays]


def _check_shapes(parts: list[Tensor], joined: int | None) -> None:
    first = parts[0]
    unequal: list[tuple[Tensor, int, Index, Index]] = []
    for part in parts[1:]:
        if part.ndim != first.ndim:
            raise refusal(f"{first} and {part} must have the same rank.")
        for axis, (a, b) in enumerate(zip(first.node.shape, part.node.shape, strict=True)):
            if axis != joined and a is not b:
                unequal.append((part, axis, a, b))
    if unequal:
        part, axis, a, b = unequal[0]
        error = mismatch(a, b, f"{first} and {part} must have the same size on axis {axis}.")
        error.pairs = [(a, b) for _, _, a, b in unequal]
        raise error
