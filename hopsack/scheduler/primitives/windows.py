"""Finds how a stage lies in global memory, looking through permutations, slices and broadcasts."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from hopsack.ir.graph.ops.shapes import regroup
from hopsack.ir.index import ONE, ZERO, Index, ceil_div, remembered, symbols_in
from hopsack.ir.launch import address_symbol, stride_symbol
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile.expressions import Apply, Expr, Read, indices_of
from hopsack.ir.tile.layouts import Storage, dot
from hopsack.scheduler.primitives.arrays import Destination
from hopsack.scheduler.primitives.decisions import With
from hopsack.scheduler.primitives.definitions import read_at
from hopsack.scheduler.primitives.queries import body_of, is_input, is_reduction, refusal
from hopsack.scheduler.primitives.stage import (
    Stage,
    decisions_of,
    home_of,
    is_output,
    schedule_of,
    sharing_of,
)


@dataclass(frozen=True)
class Window:
    """A stage as a strided piece of the array `base`. Its indices have the schedule's facts applied."""

    base: Stage
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index

    @property
    def address(self) -> Index:
        """The address of the window's first element in bytes, up to a multiple of 16."""
        return address_of(self.base) + self.offset * self.base.dtype.itemsize


def is_passed(stage: Stage) -> bool:
    """Whether the caller owns this stage's array."""
    return is_input(stage) or is_output(stage)


def is_stored(stage: Stage) -> bool:
    """Whether the stage has an array in global memory, the caller's or a temporary."""
    place = decisions_of(stage).placement
    if place and isinstance(place, With):
        place = "root" if is_output(place.leader) else decisions_of(place.leader).placement
    return place == "root" or is_output(stage) or is_input(stage)


def address_of(stage: Stage) -> Index:
    """The address of a stage's array modulo 16. A temporary is always aligned."""
    resolve = schedule_of(stage).facts.knowledge.resolve
    if destination := sharing_of(stage).destination:
        return address_of(destination.array)
    stage = home_of(stage)
    return resolve(address_symbol(stage.name)) if is_passed(stage) else ZERO


def strides_of(stage: Stage) -> tuple[Index, ...]:
    """The strides that `stage` has, or would have, in global memory."""
    resolve = schedule_of(stage).facts.knowledge.resolve
    if destination := sharing_of(stage).destination:
        return _scattered_strides(stage, destination)
    if len((home := home_of(stage)).shape) != len(stage.shape):
        if (strides := reshaped_strides(home, strides_of(home), stage.shape)) is None:
            raise refusal(
                home, f"{stage} is kept in the array of {home}, whose layout has gaps.", "set_layout"
            )
        return strides
    if is_passed(stage := home):
        # A tile may reach past an axis of size 1, whose unknown stride would then hide its alignment.
        sizes = enumerate(map(resolve, stage.shape))
        return tuple(ZERO if size is ONE else resolve(stride_symbol(stage.name, at)) for at, size in sizes)
    return _packed_strides(tuple(map(resolve, stage.shape)), decisions_of(stage).storage)


def reshaped_strides(
    array: Stage, strides: tuple[Index, ...], shape: tuple[Index, ...]
) -> tuple[Index, ...] | None:
    """The strides of an array that is seen in another shape, or None if a temporary's gaps forbid that."""
    resolve, found = schedule_of(array).facts.knowledge.resolve, [ZERO] * len(shape)
    for before, after, _ in regroup(array.shape, shape):
        long = [axis for axis in before if resolve(array.shape[axis]) is not ONE]
        has_gap = any(strides[a] is not strides[b] * resolve(array.shape[b]) for a, b in pairwise(long))
        if has_gap and not is_passed(array):  # of the caller's array, a fact says that it has none
            return None
        step = strides[long[-1]] if long else ZERO
        for axis in reversed(after):
            found[axis], step = step, step * resolve(shape[axis])
    return tuple(found)


def _scattered_strides(stage: Stage, destination: Destination) -> tuple[Index, ...]:
    """How far apart neighbours of a scatter stage land, as a guide for schedulers. Lowering never uses it.

    Positions from memory are taken to be consecutive, and the ends of rows are ignored.
    """
    places, strides = iter(destination.places), strides_of(destination.array)
    steps: dict[str, Index] = {}
    for at, stride in zip(destination.indices, strides, strict=True):
        if at is None:
            for name in symbols_in(indices_of([next(places)])):
                steps.setdefault(name, stride)
        for atoms, factor in () if at is None else at.terms:
            inner = atoms[0].args[0] if atoms[0].op == "mod" else Index.term(atoms, 1)
            for parts, own in inner.terms:
                if len(parts) == 1 and not parts[0].args:
                    steps[parts[0].text] = stride * factor * own
    far = max(strides, key=lambda stride: stride is not ONE and stride is not ZERO, default=ZERO)
    return tuple(steps.get(SymbolKind.POSITION.name_for(axis), far) for axis in range(len(stage.shape)))


@remembered
def _packed_strides(shape: tuple[Index, ...], storage: Storage) -> tuple[Index, ...]:
    strides: dict[int, Index] = {}
    step = ONE
    for axis in reversed(storage.order or range(len(shape))):
        size = shape[axis]
        size = size if strides else ceil_div(size, storage.align) * storage.align + storage.padding
        strides[axis], step = step, step * size
    return tuple(strides[axis] for axis in range(len(shape)))


def window_of(stage: Stage) -> Window | None:
    """Where `stage` lies in global memory.

    It is None unless the stage is there itself, or is a strided view of one that is.
    """
    shape = tuple(map(schedule_of(stage).facts.knowledge.resolve, stage.shape))
    return window_at(stage, probes(shape), shape)


def window_at(stage: Stage, indices: tuple[Index, ...], shape: tuple[Index, ...]) -> Window | None:
    """The window of a view with this `shape` that reads `stage` at `indices`, which are in its `probes`."""
    resolve, axes, base = schedule_of(stage).facts.knowledge.resolve, probes(shape), stage
    while not is_stored(base):
        read = _copied(body_of(base))
        if is_reduction(base) or read is None or not isinstance(read.source, Stage):
            return None
        base, indices = read.source, read_at(tuple(map(resolve, read.indices)), indices)
    if base.dtype is not stage.dtype and not (base.dtype.is_narrow and stage.dtype is base.dtype.computed):
        return None
    found = _strides_and_offset(axes, indices, strides_of(base))
    return found and Window(base, shape, *found)


@remembered
def probes(shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """A symbol for the position along each axis of a tensor of this shape."""
    return tuple(SymbolKind.PROBE.symbol(axis, max(size.hi - 1, 0)) for axis, size in enumerate(shape))


@remembered
def _strides_and_offset(
    axes: tuple[Index, ...], indices: tuple[Index, ...], base_strides: tuple[Index, ...]
) -> tuple[tuple[Index, ...], Index] | None:
    """How an array that is read at `indices` lies along `axes`, or None if its steps are uneven."""
    rest, strides = dot(indices, base_strides), []
    for axis in axes:
        part, rest = rest.partition(axis.symbols)
        strides.append(part.substitute(dict.fromkeys(axis.symbols, 1)))
        if strides[-1] * axis is not part or SymbolKind.PROBE.occurs_in(strides[-1]):
            return None
    return tuple(strides), rest


def _copied(body: Expr | None) -> Read | None:
    """The read in a body that does nothing else, or only widens a narrow float on the way."""
    if isinstance(body, Apply) and body.function == "cast" and body.dtype is body.args[0].dtype.computed:
        body = body.args[0]
    return body if isinstance(body, Read) else None


def memory_order(stage: Stage) -> tuple[int, ...]:
    """The axes of `stage` in their own order, except that one known to be contiguous comes last."""
    window = window_of(stage)
    if window is None:
        return decisions_of(stage).storage.order or tuple(range(len(stage.shape)))
    return tuple(sorted(range(len(stage.shape)), key=lambda axis: window.strides[axis] is ONE))
