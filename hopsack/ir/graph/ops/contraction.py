"""Builds `Contract` nodes: chooses their types, numbers their labels, and finds them in sums of products."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from hopsack.ir.dtypes import DType, bool_, float32, int32
from hopsack.ir.graph.nodes import Contract, Convert, Elementwise, Input, Node, View, position
from hopsack.ir.graph.ops.arguments import as_dtype, describe, refusal
from hopsack.ir.graph.ops.nodes import apply, cast, common_type, make, promoted, spread, view
from hopsack.ir.graph.ops.shapes import squeeze
from hopsack.ir.graph.promotion import promote
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Index

Precision: TypeAlias = Literal["tf32"] | None
Sizes: TypeAlias = Mapping[Hashable, Index]


@dataclass(frozen=True, eq=False)
class Factor:
    """A tensor with a label for each axis, as in einsum."""

    tensor: Tensor
    labels: tuple[Hashable, ...]

    def unbroadcast(self, sizes: Sizes) -> Factor:
        """This factor without the axes of size 1 that stand for longer ones."""
        shape = self.tensor.node.shape
        gone = [axis for axis, label in enumerate(self.labels) if shape[axis] is not sizes[label]]
        if not gone:
            return self
        kept = tuple(label for axis, label in enumerate(self.labels) if axis not in gone)
        return Factor(squeeze(self.tensor, gone), kept)

    def diagonal(self) -> Factor:
        """This factor with each label once, which takes the diagonal where a label is repeated."""
        sizes = dict(zip(self.labels, self.tensor.node.shape, strict=True))
        if len(sizes) == len(self.labels):
            return self
        labels = tuple(sizes)
        indices = [position(labels.index(label)) for label in self.labels]
        return Factor(view(self.tensor, indices, list(sizes.values())), labels)

    def arranged(self, labels: Sequence[Hashable], sizes: Sizes) -> Factor:
        """This factor, permuted and broadcast to have exactly `labels`, which include its own."""
        axes = [labels.index(label) for label in self.labels]
        return Factor(spread(self.tensor, axes, [sizes[label] for label in labels]), tuple(labels))


def contract(
    left: Factor,
    right: Factor,
    output: Sequence[Hashable],
    sizes: Sizes,
    dtype: DType | None = None,
    precision: Precision = None,
) -> Tensor:
    """The product of two factors, summed over the labels that `output` lacks."""
    left, right = left.unbroadcast(sizes), right.unbroadcast(sizes)
    summed = [label for label in dict.fromkeys(left.labels + right.labels) if label not in output]
    left, right = (
        factor.arranged([*factor.labels, *(label for label in summed if label not in factor.labels)], sizes)
        for factor in (left, right)
    )
    dtype = product_type(left.tensor, right.tensor) if dtype is None else as_dtype(dtype)
    a, b, accumulator = _operands(left.tensor, right.tensor, dtype)
    if precision is not None and precision != "tf32":
        raise refusal(f'the precision is {describe(precision)}; it must be None or "tf32".')
    if precision is not None and a.dtype is not float32:
        raise refusal(f'precision="tf32" is for float32 products, but this one is in {a.dtype}.')

    if summed:
        order = [*output, *summed]
        numbers = [tuple(map(order.index, factor.labels)) for factor in (left, right)]
        shape = [sizes[label] for label in output]
        result = make(Contract(numbers[0], numbers[1], precision), [a, b], shape, accumulator)
    else:
        pair = Factor(promoted(a, accumulator), left.labels), Factor(promoted(b, accumulator), right.labels)
        result = apply("multiply", [factor.arranged(output, sizes).tensor for factor in pair], accumulator)
    return result if accumulator is dtype else cast(result, dtype)


def product_type(*operands: Tensor) -> DType:
    """The type of a sum of products, when the user names none. Bytes are too small to add up in."""
    if all(x.dtype.is_integer and x.dtype.bits == 8 for x in operands):
        return int32
    dtype = common_type(*operands)
    return float32 if dtype.is_float and all(x.dtype.bits == 8 for x in operands) else dtype


def rounded_operands(a: Tensor, b: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """The operands as a product of type `dtype` sees them, for a caller that moves their elements first."""
    a, b = (
        cast(x, x.dtype) if x.dtype.is_narrow and not _is_rounded(x.node) else x
        for x in _operands(a, b, dtype)[:2]
    )
    return a, b


def _operands(a: Tensor, b: Tensor, dtype: DType) -> tuple[Tensor, Tensor, DType]:
    """The operands of a product whose result has type `dtype`, and the type to accumulate in."""
    common, natural = common_type(a, b), product_type(a, b).computed
    of_bytes = all(x.dtype.bits == 8 and x.dtype is not bool_ for x in (a, b))
    if natural is bool_:
        common = natural = int32
    if natural.is_integer and dtype.is_integer:
        wide = dtype if dtype.bits > natural.bits else natural
    elif natural.is_integer and of_bytes:
        wide = natural  # exact and fast, where a float sum would be neither
    else:
        wide = promote(natural, dtype.computed)
    accumulator = dtype if dtype.computed is wide else wide
    if wide is not natural:
        common = wide
    elif of_bytes and a.dtype.is_float == b.dtype.is_float:
        return a, b, accumulator  # tensor cores mix the byte types of one kind as they are
    return _operand(a, common), _operand(b, common), accumulator


def _operand(x: Tensor, dtype: DType) -> Tensor:
    """`x` promoted to `dtype`, after the rounding to its own type that every operand of a product gets."""
    if x.dtype is not dtype and x.dtype.is_narrow and not _is_rounded(x.node):
        x = cast(x, x.dtype)
    return promoted(x, dtype)


def _is_rounded(node: Node) -> bool:
    while isinstance(node.operation, View):
        node = node.operands[0]
    return node.operation in (Input(), Convert(explicit=True))


def as_matrix_product(x: Tensor, axes: Sequence[int], dtype: DType) -> Tensor | None:
    """The sum of `x` over `axes` as a `Contract`, if `x` is a product of two matrices, broadcast."""
    # An integer product that wraps before it is widened is no matrix product.
    if x.node.operation != Elementwise("multiply") or dtype.computed is not x.dtype.computed or not axes:
        return None
    sizes: dict[Hashable, Index] = dict(enumerate(x.node.shape))
    left, right = (_before_broadcast(operand) for operand in x.node.operands)
    a, b = (
        {label for label, size in zip(f.labels, f.tensor.node.shape, strict=True) if size is not ONE}
        for f in (left, right)
    )
    if not (a - b and b - a and a & b & set(axes)) or (a ^ b) & set(axes):
        return None
    output = [axis for axis in range(x.ndim) if axis not in axes]
    if any(sizes[axis] is not ONE and axis not in a | b for axis in range(x.ndim)):
        return None
    sizes[None] = ZERO  # matches no axis of size 1, so those without a label are dropped
    present = [axis for axis in output if axis in left.labels + right.labels]
    result = contract(left, right, present, sizes, dtype)
    return Factor(result, tuple(present)).arranged(output, sizes).tensor


def _before_broadcast(node: Node) -> Factor:
    """The tensor that `node` repeats, labelled with the axes of `node`; None marks a stretched axis."""
    labels: tuple[Hashable, ...] = tuple(range(len(node.shape)))
    while isinstance(node.operation, View) and not node.requirements:
        source = node.operands[0]
        axes = {position(axis): axis for axis in range(len(node.shape))}
        inner: list[Hashable] = []
        for index, size in zip(node.operation.indices, source.shape, strict=True):
            if index in axes and node.shape[axes[index]] is size:
                inner.append(labels[axes.pop(index)])
            elif size is ONE and index is ZERO:
                inner.append(None)
        if len(inner) < len(source.shape) or not axes:
            break
        node, labels = source, tuple(inner)
    return Factor(Tensor(node), labels)
