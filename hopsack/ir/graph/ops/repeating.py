"""Operations that repeat or rotate elements: each is one `View`."""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.ir.graph.ops.arguments import Axes, as_axis, as_index, as_shape, as_tensor, as_tuple, refusal
from hopsack.ir.graph.ops.nodes import not_negative, positions, view
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.ops.shapes import reshape
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, ZERO, Index, maximum


@operation
def repeat(x: Tensor, repeats: int | Index, /, *, axis: int | None = None) -> Tensor:
    """`x` with each element along `axis` there `repeats` times in a row; with no axis, `x` flattened."""
    if isinstance(repeats, Tensor):
        raise refusal("the counts are a tensor, but a shape cannot depend on values. Pass one int.")
    (times,) = as_shape(as_index(repeats, "the number of repeats"))
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = as_axis(axis, as_tensor(x).ndim)
    shape, indices = list(x.node.shape), positions(x.ndim)
    indices[axis] = ZERO if shape[axis] is ONE else indices[axis] // _divisor(times)
    shape[axis] *= times
    return view(x, indices, shape, not_negative([times]))


@operation
def tile(x: Tensor, repetitions: Sequence[int | Index], /) -> Tensor:
    """Copies of `x` side by side, so many along each axis. The shorter of the two gets leading 1s."""
    counts = as_shape(repetitions)
    rank = max(as_tensor(x).ndim, len(counts))
    sizes, counts = ((ONE,) * (rank - len(given)) + given for given in (x.node.shape, counts))
    axes = list(zip(positions(rank), sizes, counts, strict=True))
    indices = [at if times is ONE else at % _divisor(size) for at, size, times in axes]
    return view(x, indices[rank - x.ndim :], [size * times for _, size, times in axes], not_negative(counts))


@operation
def roll(x: Tensor, /, shift: int | Index | Sequence[int | Index], *, axis: Axes = None) -> Tensor:
    """`x` moved forward along each axis, and what leaves at the end comes in at the front.

    With no axis, `x` is rolled as if it were flat.
    """
    shifts = [as_index(by, "a shift") for by in as_tuple(shift)]
    if axis is None:
        return reshape(roll(reshape(x, -1), shifts, axis=[0] * len(shifts)), x.node.shape)
    axes = [as_axis(at, as_tensor(x).ndim) for at in as_tuple(axis)]
    if len(shifts) not in (1, len(axes)):
        raise refusal(f"there are {len(shifts)} shifts for {len(axes)} axes; give one, or one for each axis.")
    indices = positions(as_tensor(x).ndim)
    for at, by in zip(axes, shifts * len(axes), strict=False):
        size = _divisor(x.node.shape[at])
        indices[at] = (indices[at] + -by % size) % size
    return view(x, indices, x.node.shape)


def _divisor(size: Index) -> Index:
    """A size to divide positions by. If it is 0 there are no positions, so any number will do."""
    return size if size.terms else maximum(size, 1)
