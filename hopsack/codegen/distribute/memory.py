"""Loads and stores of a thread's points, in vectors as wide as adjacency and alignment are known to allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

from hopsack.codegen.distribute.points import Points
from hopsack.codegen.distribute.scope import Scope
from hopsack.ir.dtypes import int32
from hopsack.ir.index import ZERO, Condition, Index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared, Value, call, constant, join, pick
from hopsack.ir.launch import Pointer
from hopsack.ir.target import BANK_BYTES, VECTOR_BYTES
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import Read
from hopsack.ir.tile.layouts import dot


@dataclass(frozen=True, eq=False)
class Access:
    """A buffer, and where in it each point is."""

    buffer: Pointer | Shared
    address: Index
    offsets: list[Index]
    guards: list[tuple[Condition, ...]]
    ranks: list[Index] | None

    def is_aligned(self, point: int, width: int) -> bool:
        itemsize = self.buffer.dtype.itemsize
        return (self.address.divisor | self.offsets[point].divisor * itemsize) % (width * itemsize) == 0


def locate(points: Points, buffer: object, indices: Sequence[Index], guards: Sequence[Condition]) -> Access:
    scope = points.scope
    if isinstance(buffer, t.Global):
        pointer = scope.builder.argument(Pointer(buffer.name, buffer.dtype))
        return Access(
            pointer, buffer.address, points.each(dot(indices, buffer.strides)), points.guards(guards), None
        )
    assert isinstance(buffer, t.SharedTile)
    indices, ranks = list(indices), None
    if buffer.spread_over:
        axis, digit = buffer.spread_over
        away = (indices[axis] // buffer.shape[axis] - digit.symbol) * digit.stride
        indices[axis] %= buffer.shape[axis]
        ranks = points.each(scope.rank + away) if away else None
    offsets = points.each(scope.shared_offset(buffer, indices))
    return Access(scope.shared[buffer], ZERO, offsets, points.guards(guards), ranks)


def vectors(access: Access, chosen: Sequence[int]) -> dict[int, list[list[int]]]:
    """The `chosen` points in runs at neighbouring offsets, by the length of the run."""
    ranks = access.ranks or [ZERO] * len(access.offsets)
    left: dict[tuple[Index, Index], list[int]] = defaultdict(list)
    for point in chosen:
        left[access.offsets[point], ranks[point]].append(point)
    runs: dict[int, list[list[int]]] = defaultdict(list)
    width = VECTOR_BYTES // access.buffer.dtype.itemsize
    while width:
        for (offset, rank), here in list(left.items()):
            while here and (width == 1 or access.is_aligned(here[0], width)):
                places = [left.get((offset + step, rank)) for step in range(width)]
                if not all(places):
                    break
                runs[width].append([place.pop(0) for place in places if place])
        width //= 2
    return runs


def _distinct(access: Access) -> dict[int, int]:
    """For each point that can be reached, the first one that makes the same access."""
    first: dict[object, int] = {}
    keys = zip(access.offsets, access.guards, access.ranks or access.offsets, strict=True)
    return {at: first.setdefault(key, at) for at, key in enumerate(keys) if not any(g.never for g in key[1])}


@dataclass(frozen=True, eq=False)
class _Batch:
    """Runs of one length as operands. A run is accessed whole only where all its points pass their guards."""

    offset: Value
    width: int
    mask: Value | None
    rank: Value | None

    @staticmethod
    def of(scope: Scope, access: Access, runs: Sequence[Sequence[int]]) -> _Batch:
        indices = scope.indices
        offset = indices.values(
            [access.offsets[run[0]] for run in runs], int32 if isinstance(access.buffer, Shared) else None
        )
        mask = indices.mask([[guard for point in run for guard in access.guards[point]] for run in runs])
        rank = indices.values([access.ranks[run[0]] for run in runs], int32) if access.ranks else None
        return _Batch(offset, len(runs[0]), mask, rank)


def _leftovers(
    scope: Scope, access: Access, runs: Sequence[Sequence[int]], whole: _Batch
) -> tuple[Value, _Batch] | None:
    """Where a guard may cut through a run: whether any is cut, and the single accesses that stand in."""
    if whole.mask is None or all(len({access.guards[point] for point in run}) == 1 for run in runs):
        return None
    single = _Batch.of(scope, access, [[point] for run in runs for point in run])
    cut = ~whole.mask
    spread = pick(cut, [at // whole.width % cut.width for at in range(len(runs) * whole.width)])
    mask = spread if single.mask is None else single.mask & spread
    any_cut = reduce(Value.__or__, (pick(cut, [at]) for at in range(cut.width)))
    return any_cut, _Batch(single.offset, 1, mask, single.rank)


def load(points: Points, read: Read, guards: Sequence[Condition] = ()) -> Value:
    scope, builder = points.scope, points.scope.builder
    access = locate(points, read.source, read.indices, (*read.guards, *guards))
    same = _distinct(access)
    parts: list[Value] = []
    order: list[int] = []
    for runs in vectors(access, list(dict.fromkeys(same.values()))).values():
        batch = _Batch.of(scope, access, runs)
        value = builder.load(
            access.buffer, batch.offset, vector=batch.width, mask=batch.mask, rank=batch.rank
        )
        if leftovers := _leftovers(scope, access, runs, batch):
            any_cut, single = leftovers
            assert single.mask
            value = builder.declare(value.name, value.dtype, value.width, value)
            with builder.when(any_cut):
                tail = builder.load(access.buffer, single.offset, mask=single.mask, rank=single.rank)
                builder.assign(value, call("where", single.mask, tail, value))
        parts.append(value)
        order += [point for run in runs for point in run]
    place = {point: at for at, point in enumerate(order)}
    elements = [place[same[point]] if point in same else len(order) for point in range(points.count)]
    parts += [constant(read.dtype, 0)] * (len(same) < points.count)
    return pick(join(*parts), elements if len(set(elements)) > 1 else elements[:1])


def store(points: Points, write: t.Write, value: Value, guards: Sequence[Condition]) -> None:
    scope, builder = points.scope, points.scope.builder
    access = locate(points, write.buffer, write.indices, guards)
    for runs in vectors(access, list(dict.fromkeys(_distinct(access).values()))).values():
        batch = _Batch.of(scope, access, runs)
        ordered = pick(value, [point % value.width for run in runs for point in run])
        builder.store(
            access.buffer, batch.offset, ordered, vector=batch.width, mask=batch.mask, rank=batch.rank
        )
        if leftovers := _leftovers(scope, access, runs, batch):
            any_cut, single = leftovers
            with builder.when(any_cut):
                builder.store(access.buffer, single.offset, ordered, mask=single.mask, rank=single.rank)


def fold(points: Points, write: t.Write, value: Value, guards: Sequence[Condition]) -> None:
    scope, builder = points.scope, points.scope.builder
    access = locate(points, write.buffer, write.indices, guards)
    operation = cast(st.AtomicOperation, write.atomic)
    distinct = _distinct(access)
    if write.origin:  # Updates of one element all count.
        origins = list(zip(*map(points.each, write.origin), strict=True))
        distinct = {point: origins.index(origins[point]) for point in distinct}
    for point in dict.fromkeys(distinct.values()):
        at, old = _Batch.of(scope, access, [[point]]), builder.register("old", value.dtype)
        part = pick(value, [point % value.width])
        builder.add(st.Atomic(old, access.buffer, at.offset, operation, part, mask=at.mask))


def copy_async(points: Points, statement: t.Map, guards: Sequence[Condition]) -> None:
    scope, (write,) = points.scope, statement.writes
    read = write.value
    assert isinstance(read, Read)
    source = locate(points, read.source, read.indices, read.guards)
    target = locate(points, write.buffer, write.indices, guards)
    assert isinstance(source.buffer, Pointer) and isinstance(target.buffer, Shared)
    bounds = [points.each(guard.index) for guard in read.guards]

    def fits(run: Sequence[int]) -> bool:
        """Whether one cp.async can copy `run`. Its guards may cut off only the end of the copy."""
        adjacent = all(source.offsets[point] is source.offsets[run[0]] + at for at, point in enumerate(run))
        falling = all((bound[run[-1]] - bound[run[0]]).hi <= 0 or bound[run[0]].lo >= 0 for bound in bounds)
        return (
            adjacent
            and falling
            and source.is_aligned(run[0], len(run))
            and len({target.guards[p] for p in run}) == 1
        )

    for width, runs in vectors(target, list(dict.fromkeys(_distinct(target).values()))).items():
        while width * read.dtype.itemsize >= BANK_BYTES and width and not all(map(fits, runs)):
            width //= 2
            runs = [half for run in runs for half in (run[:width], run[width:])]
        if width * read.dtype.itemsize < BANK_BYTES:
            raise statement.refusal(
                f"each thread must copy aligned runs of at least {BANK_BYTES} bytes, and the layout of "
                f"{source.buffer.name} is not known to allow that"
            )
        batch = _Batch.of(scope, target, runs)
        masks = [scope.indices.mask([source.guards[run[at]] for run in runs]) for at in range(width)]
        if all(len({source.guards[point] for point in run}) == 1 for run in runs):
            valid = masks[0] and call("where", masks[0], width, 0)
        else:
            valid = reduce(
                Value.__add__, (mask.astype(int32) if mask else constant(int32, 1) for mask in masks)
            )
        valid = valid and pick(valid, [at % valid.width for at in range(len(runs))])
        origin = scope.indices.values([source.offsets[run[0]] for run in runs])
        scope.builder.add(
            st.CpAsync(target.buffer, batch.offset, source.buffer, origin, width, valid, batch.mask)
        )
