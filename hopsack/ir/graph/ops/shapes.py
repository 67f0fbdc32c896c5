"""Operations that keep every element and change only the shape: each is one `View`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product as pairs

from hopsack.ir.graph.nodes import position
from hopsack.ir.graph.ops.arguments import (
    Axes,
    Shape,
    Size,
    as_axes,
    as_shape,
    as_tensor,
    as_tuple,
    is_int,
    mismatch,
    refusal,
    require,
)
from hopsack.ir.graph.ops.nodes import common_type, not_negative, positions, promoted, spread, stretch, view
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Condition, Index, product, remembered, total


@operation
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axis `axes[i]` as axis `i`."""
    order = as_axes(as_tuple(axes), as_tensor(x).ndim)
    if len(order) != x.ndim:
        raise refusal(f"the axes {axes} must name each of the {x.ndim} axes of {x} once.")
    return spread(x, [order.index(axis) for axis in range(x.ndim)], [x.node.shape[axis] for axis in order])


@operation
def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes swapped."""
    if as_tensor(x).ndim < 2:
        raise refusal(f"{x} has rank {x.ndim}; at least 2 is needed.")
    return moveaxis(x, -1, -2)


@operation
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """`x` with the axes `source` moved to `destination`, and the others in their order."""
    old, new = (as_axes(as_tuple(axes), as_tensor(x).ndim) for axes in (source, destination))
    if len(old) != len(new):
        raise refusal(f"the source {source} and the destination {destination} must name equally many axes.")
    others = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [old[new.index(axis)] if axis in new else next(others) for axis in range(x.ndim)])


@operation
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with a new axis of size 1 at each of `axis`, which counts the axes of the result."""
    rank = as_tensor(x).ndim + len(as_tuple(axis))
    new, sizes = as_axes(as_tuple(axis), rank), iter(x.node.shape)
    shape = [ONE if at in new else next(sizes) for at in range(rank)]
    return spread(x, [at for at in range(rank) if at not in new], shape)


@operation
def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without these axes, which must have the fixed size 1."""
    gone, shape = as_axes(as_tuple(axis), as_tensor(x).ndim), x.node.shape
    for at in gone:
        if shape[at] is not ONE:
            raise mismatch(shape[at], ONE, f"axis {at} of {x} has size {shape[at]}; it must be 1.")
    kept = [at for at in range(x.ndim) if at not in gone]
    indices = [ZERO if at in gone else position(kept.index(at)) for at in range(x.ndim)]
    return view(x, indices, [shape[at] for at in kept]) if gone else x


@operation
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """`x` in reverse order along these axes, by default all."""
    indices = positions(as_tensor(x).ndim)
    for at in as_axes(axis, x.ndim):
        indices[at] = x.node.shape[at] - 1 - indices[at]
    return view(x, indices, x.node.shape)


@operation
def broadcast_to(x: Tensor, /, shape: Sequence[Size]) -> Tensor:
    """`x` repeated along new leading axes and along those of size 1."""
    target = as_shape(shape)
    if as_tensor(x).ndim > len(target):
        raise refusal(f"{x} does not broadcast to {target}, which has fewer axes.")
    for size, wanted in zip(reversed(x.node.shape), reversed(target), strict=False):
        if size is not wanted and size is not ONE:
            problem = f"its size {size} cannot become {wanted}; only a 1 stretches."
            raise mismatch(size, wanted, f"{x} does not broadcast to {target}: {problem}")
    result = stretch(x, target)
    if result is not x:
        result.node.requirements = not_negative(target)
    return result


def fitted(parameter: Tensor, x: Tensor) -> Tensor:
    """Prepares a weight or a bias to be combined with `x`, and refuses one that `x` must broadcast to."""
    return broadcast_to(promoted(as_tensor(parameter), common_type(x, parameter)), x.node.shape)


@operation
def reshape(x: Tensor, /, shape: Size | Sequence[Size], *, copy: bool | None = None) -> Tensor:
    """The elements of `x`, in row-major order, in another shape. One size may be -1, for "the rest".

    `copy` is the array API's, and makes no difference to tensors, which never change.
    """
    old = as_tensor(x).node.shape
    new = _complete(old, as_tuple(shape))
    if new == old:
        return x
    requirements = not_negative(new)
    for _, _, condition in regroup(old, new):
        if not condition.always:
            problem = f"{x} has {product(old)} elements, and the shape {new} has {product(new)}."
            requirements += require(condition, problem)
    return view(x, reshaped_indices(old, new), new, requirements)


@remembered
def reshaped_indices(old: Shape, new: Shape) -> Shape:
    indices = [ZERO] * len(old)
    for before, after, _ in regroup(old, new):
        flat = flat_position(after, new)
        for at, axis in enumerate(before):
            digit = flat // product(old[inner] for inner in before[at + 1 :])
            indices[axis] = digit % old[axis] if at else digit
    return tuple(indices)


def flat_position(axes: Sequence[int], shape: Shape) -> Index:
    """The row-major position within these axes of `shape`."""
    strides = (product(shape[inner] for inner in axes[at + 1 :]) for at in range(len(axes)))
    return total(position(axis) * stride for axis, stride in zip(axes, strides, strict=True))


@remembered
def regroup(old: Shape, new: Shape) -> Sequence[tuple[tuple[int, ...], tuple[int, ...], Condition]]:
    """The shortest runs of old and of new axes that hold the same elements, each with what that takes.

    A reshape mixes positions only within such a pair, so short runs keep the indices simple.
    Axes of size 1 are in no run.
    """
    before, after = ([axis for axis, size in enumerate(shape) if size is not ONE] for shape in (old, new))
    if product(old) is ZERO or product(new) is ZERO:
        return [(tuple(before), tuple(after), product(old) == product(new))]
    groups: list[tuple[tuple[int, ...], tuple[int, ...], Condition]] = []
    while before and after and old[before[-1]] is new[after[-1]]:
        groups.append(((before.pop(),), (after.pop(),), ZERO == 0))
    while before or after:
        for i, j in pairs(range(1, len(before) + 1), range(1, len(after) + 1)):
            condition = _divides(product(old[axis] for axis in before[:i]), [new[axis] for axis in after[:j]])
            if condition is not None:
                break
        else:
            i, j = len(before), len(after)
            condition = product(old[axis] for axis in before) == product(new[axis] for axis in after)
        groups.append((tuple(before[:i]), tuple(after[:j]), condition))
        before, after = before[i:], after[j:]
    return groups


def _divides(whole: Index, parts: list[Index]) -> Condition | None:
    """The facts under which `parts` multiply to `whole`, if they were made by dividing it."""
    if product(parts) is whole:
        return ZERO == 0
    for at, part in enumerate(parts):
        others = product(parts[:at] + parts[at + 1 :])
        if part.terms and part is whole // others:
            return whole % others == 0
    return None


def _complete(old: Shape, shape: tuple[Size, ...]) -> Shape:
    """`shape` with its -1, if any, worked out."""
    unknown = [at for at, size in enumerate(shape) if is_int(size) and size == -1]
    if len(unknown) > 1:
        raise refusal(f"the shape {shape} has -1 more than once; only one size can be worked out.")
    new = list(as_shape([1 if at in unknown else size for at, size in enumerate(shape)]))
    if unknown:
        remaining, divisor = list(old), ONE
        for size in new:
            if size in remaining:
                remaining.remove(size)
            else:
                divisor *= size
        if product(new) is ZERO or (product(remaining) % divisor == 0).never:
            raise refusal(f"the shape {shape} cannot hold {product(old)} elements, whatever -1 stands for.")
        new[unknown[0]] = product(remaining) // divisor
    return tuple(new)
