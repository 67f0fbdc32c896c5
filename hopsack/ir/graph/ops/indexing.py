"""Operations that pick elements out: slices, splits and gathers.

Bounds on a fixed size are clamped, as in NumPy. Bounds on a run-time size are required to lie
within the axis, which keeps the size of the result a plain difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

from hopsack.ir.dtypes import int64
from hopsack.ir.graph.nodes import Gather, position
from hopsack.ir.graph.ops.arguments import (
    as_axis,
    as_index,
    as_int,
    as_tensor,
    as_tuple,
    describe,
    is_int,
    refusal,
    require,
)
from hopsack.ir.graph.ops.creation import steps
from hopsack.ir.graph.ops.elementwise import add, astype, bitwise_and, where
from hopsack.ir.graph.ops.nodes import broadcast_shapes, make, positions, spread, stretch, type_of, view
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.ops.shapes import reshape
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Index, index, product
from hopsack.ir.launch import Fact


def expand_key(x: Tensor, key: Any) -> list[Any]:
    """The items of `key` with its ellipsis, stated or not, written out as whole slices."""
    items = list(as_tuple(key))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise refusal("an index may hold only one ellipsis.")
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > x.ndim:
        raise refusal(f"{used} axes are indexed, but {x} has {x.ndim}.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (x.ndim - used), *items[at + 1 :]]


@operation
def subscript(x: Tensor, key: Any, /) -> Tensor:
    """`x[key]`, for ints, slices, None and an ellipsis, or for tensors that number the leading axes."""
    if isinstance(key, Tensor):
        return take(x, key, axis=0)
    items = as_tuple(key)
    if any(isinstance(item, Tensor) for item in items) and all(
        isinstance(i, Tensor) or is_int(i) for i in items
    ):
        return _look_up(x, items)
    indices: list[Index] = []
    shape: list[Index] = []
    requirements: tuple[Fact, ...] = ()
    for item in expand_key(x, key):
        if item is None:
            shape.append(ONE)
            continue
        size = x.node.shape[len(indices)]
        if isinstance(item, slice):
            start, step, length, needed = _slice(item, size)
            indices.append(start + position(len(shape)) * step)
            shape.append(length)
        elif is_int(item) or isinstance(item, Index):
            problem = f"{item} is out of range for axis {len(indices)} of {x}, which has size {size}."
            element, needed = _from_front(index(item), size, problem)
            needed += require(element < size, problem)
            indices.append(element)
        else:
            raise refusal(
                f"{describe(item)} is not an int, a slice, None or an ellipsis. "
                "To pick elements by number, use `take` or `take_along_axis`."
            )
        requirements += needed
    return view(x, indices, shape, requirements)


def _look_up(x: Tensor, numbers: Sequence[Tensor | int]) -> Tensor:
    """`x[i, j, ...]` as one gather from the leading axes merged. The numbers broadcast together."""
    if len(numbers) > x.ndim:
        raise refusal(f"{len(numbers)} axes are indexed, but {x} has {x.ndim}.")
    sizes, rest = x.node.shape[: len(numbers)], x.node.shape[len(numbers) :]
    terms, inside = [], []
    for axis, number in enumerate(numbers):
        if isinstance(number, Tensor):
            _check_indices(number)
        at = astype(number, int64)
        if type_of(number).kind == "int":
            at = where(at < 0, at + sizes[axis], at)
        terms.append(at * product(sizes[axis + 1 :]))
        inside += [at >= 0, at < sizes[axis]]
    flat = where(reduce(bitwise_and, inside), reduce(add, terms), product(sizes))
    return take(reshape(x, (product(sizes), *rest)), flat, axis=0)


def _slice(item: slice, size: Index) -> tuple[Index, int, Index, tuple[Fact, ...]]:
    """The start, step and length of a slice, and the facts that they need of run-time sizes."""
    step = 1 if item.step is None else as_int(item.step, "the step of a slice")
    if step == 0:
        raise refusal("the step of a slice must not be 0.")
    given = [None if n is None else as_index(n, "a bound of a slice") for n in (item.start, item.stop)]
    if not size.terms and not any(bound is not None and bound.terms for bound in given):
        fixed = range(size.constant)[item]
        return index(fixed.start if fixed else 0), step, index(len(fixed)), ()

    problem = f"the slice {item.start}:{item.stop} does not lie within an axis of size {size}."
    bounds = [ZERO, size] if step > 0 else [size - 1, index(-1)]
    last = bounds[step > 0]
    needed: tuple[Fact, ...] = ()
    for at, bound in enumerate(given):
        if bound is not None:
            bounds[at], facts = _from_front(bound, size, problem)
            needed += facts + require(bounds[at] <= last, problem)
    length = steps(bounds[0], bounds[1], step)
    return bounds[0], step, length, needed + require(length >= 0, problem)


def _from_front(number: Index, size: Index, problem: str) -> tuple[Index, tuple[Fact, ...]]:
    """Counts a position from the front, given one that counts from the end if it is negative.

    Also returns the facts that keep it from being below 0.
    """
    if number.hi <= 0 and number is not ZERO:
        return size + number, require(number < 0, problem) + require(size + number >= 0, problem)
    return number, require(number >= 0, problem)


@operation
def split(x: Tensor, sections: int | Sequence[int | Index], /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """`x` cut along `axis` into a number of equal parts, or at each of a sequence of positions."""
    axis = as_axis(axis, as_tensor(x).ndim)
    if isinstance(sections, Sequence):
        cuts = pairwise([None, *sections, None])
        return tuple(subscript(x, (*[slice(None)] * axis, slice(*bounds))) for bounds in cuts)
    if as_int(sections, "the number of parts") < 1:
        raise refusal(f"the number of parts is {sections}; it must be at least 1.")
    shape, indices = list(x.node.shape), positions(x.ndim)
    problem = f"axis {axis} of {x} has size {shape[axis]}, which is not a multiple of {sections}."
    requirements = require(shape[axis] % sections == 0, problem)
    shape[axis] //= sections
    parts = []
    for part in range(sections):
        indices[axis] = position(axis) + shape[axis] * part
        parts.append(view(x, indices, shape, requirements))
    return tuple(parts)


@operation
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` along `axis` that `indices` number; with no axis, of `x` flattened.

    Negative indices count from the end. Those out of range give NaN, or 0 in a type without it.
    """
    _check_indices(indices)
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = as_axis(axis, as_tensor(x).ndim)
    shape = (*x.node.shape[:axis], *indices.node.shape, *x.node.shape[axis + 1 :])
    at = positions(len(shape))
    gather = Gather((*at[:axis], None, *at[axis + indices.ndim :]))
    return make(gather, [x, spread(indices, range(axis, axis + indices.ndim), shape)], shape, x.dtype)


@operation
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """For each element of `indices`, the element of `x` that it numbers along `axis`, as in `take`."""
    _check_indices(indices)
    axis = as_axis(axis, as_tensor(x).ndim)
    if indices.ndim != x.ndim:
        raise refusal(f"the indices have rank {indices.ndim}; they need the rank of {x}, {x.ndim}.")
    shape = broadcast_shapes((*x.node.shape[:axis], ONE, *x.node.shape[axis + 1 :]), indices.node.shape)
    at = [position(i) if size is shape[i] else ZERO for i, size in enumerate(x.node.shape)]
    return make(Gather((*at[:axis], None, *at[axis + 1 :])), [x, stretch(indices, shape)], shape, x.dtype)


def _check_indices(indices: Tensor) -> None:
    if not as_tensor(indices).dtype.is_integer:
        raise refusal(
            f"the indices have type {indices.dtype}; they must be integers. For a mask, use `where`."
        )
