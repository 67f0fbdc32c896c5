"""Finds the kernels whose rows are not aligned, and the array to whose vectors `peel` should fit them.

That array is the result if it runs along the rows, since a load can be realigned and a store cannot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hopsack.ir.index import ONE, ZERO, Index
from hopsack.ir.launch import address_symbol, stride_symbol
from hopsack.ir.tile.layouts import dot
from hopsack.scheduler.analysis.accesses import (
    Access,
    assume,
    assume_dense,
    is_vector,
    largest_accesses,
    widest_vector,
)
from hopsack.scheduler.analysis.segment import Position, Segment
from hopsack.scheduler.analysis.sizes import is_length
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of, sharing_of
from hopsack.scheduler.primitives.windows import address_of, is_passed, strides_of

_WIDE_ENOUGH = 8
"""Accesses of this many bytes keep the memory busy as they are."""
_FEWEST_VECTORS = 16
"""In a shorter row, the two vectors that are cut would cost more than the others save."""


@dataclass(frozen=True, eq=False)
class Peeling:
    """Where the rows of an array start, in elements, with the schedule's facts applied."""

    width: int
    distances: Mapping[Index, Index]
    offset: Index
    longest_head: int

    def apply(self, stage: Stage, at: Position, loop: Axis) -> Axis:
        """Peels a loop of a stage that is at this position of the segment."""
        restore = schedule_of(stage).facts.knowledge.restore
        strides = [restore(self.distances.get(value, ZERO)) for value in at]
        return stage.peel(loop, self.width, strides=strides, offset=restore(self.offset))


def peeling_for(
    segment: Segment, accesses: Sequence[Access], axes: Sequence[Index], *, main: Access | None = None
) -> Peeling | None:
    """As `peeling_of` the last of `axes`, but only if a loop that fuses them all is poorly aligned."""
    return (
        peeling_of(segment, accesses, axes[-1], main=main)
        if is_poorly_aligned(segment, accesses, axes)
        else None
    )


def is_poorly_aligned(segment: Segment, accesses: Sequence[Access], axes: Sequence[Index]) -> bool:
    """Whether a loop that fuses `axes` leaves some access narrow, or ends each row within a vector."""
    s, along = segment.schedule, axes[-1]
    even = _even(segment, accesses, along)
    if not even or is_length(s, segment.sizes[along]):
        return False
    width = widest_vector(segment, accesses, along)
    enough = {x: min(max(_WIDE_ENOUGH // x.array.dtype.itemsize, 2), width) for x in even}
    if not all(is_vector(segment, x, axes, enough[x]) for x in even):
        return True
    least = min(enough.values())
    return len(axes) < len(segment.sizes) and not s.holds(segment.count(axes) % least == 0)


def peeling_of(
    segment: Segment, accesses: Sequence[Access], along: Index, *, main: Access | None = None
) -> Peeling | None:
    """The peeling that aligns `main`, by default the first of the largest accesses, and all stores with it.

    It is None if there is none, or if rows are too short to gain by it. This records facts.
    """
    s, even = segment.schedule, _even(segment, accesses, along)
    main, width = main or largest_accesses(segment, accesses)[0], widest_vector(segment, accesses, along)
    stores = [x for x in accesses if x.array in segment.roots and x.step(along) == 1]
    if any(x not in even for x in (main, *stores)) or is_length(s, segment.sizes[along]):
        return None
    if not s.holds(segment.sizes[along] >= _FEWEST_VECTORS * width):
        return None
    for access in even:
        assume_dense(s, access, [list(segment.sizes)])
    for access in even:
        _assume_alike(segment, access, main)
    start, offset = _start(segment, main, along), _offset(segment, main, along)
    if offset is None or any((_start(segment, x, along) - start) % width for x in stores):
        return None
    return Peeling(width, _distances(segment, main), offset, (start % width).hi)


def _even(segment: Segment, accesses: Sequence[Access], along: Index) -> list[Access]:
    """The accesses that are contiguous along an axis, and whose rows are evenly spaced."""
    return [x for x in accesses if x.step(along) == 1 and _offset(segment, x, along) is not None]


def _distances(segment: Segment, access: Access) -> dict[Index, Index]:
    resolve = segment.schedule.facts.knowledge.resolve
    return {
        axis: resolve(step) for axis, step in Access.of(segment, access.array, access.at).distances.items()
    }


def _offset(segment: Segment, access: Access, along: Index) -> Index | None:
    """Where an access starts, in elements, if its steps are even and those `along` this axis are 1."""
    s, array, distances = segment.schedule, access.array, _distances(segment, access)
    resolve = s.facts.knowledge.resolve
    rest = resolve(dot(access.at, strides_of(array))) - dot(list(distances), list(distances.values()))
    is_even = (
        s.facts.knowledge.restore(rest).symbols <= s.symbols.keys() and not sharing_of(array).destination
    )
    return address_of(array) // array.dtype.itemsize + rest if is_even and distances[along] is ONE else None


def _start(segment: Segment, access: Access, along: Index) -> Index:
    """Where each row of an even access starts."""
    offset, distances = _offset(segment, access, along), _distances(segment, access)
    assert offset is not None
    return offset + dot(list(distances), list(distances.values())) - along


def _assume_alike(segment: Segment, access: Access, main: Access) -> None:
    """Records that two of the caller's arrays have one layout, if they do. Their rows then share a head."""
    s, a, b = segment.schedule, access.array, main.array
    if a is b or not (is_passed(a) and is_passed(b)) or len(a.shape) != len(b.shape):
        return
    resolve = s.facts.knowledge.resolve
    axes = [axis for axis, value in enumerate(main.at) if value.terms]
    pairs = [(stride_symbol(a.name, axis), stride_symbol(b.name, axis)) for axis in axes]
    pairs.append((address_symbol(a.name), address_symbol(b.name)))
    unknown = [left == right for left, right in pairs if resolve(left) is not resolve(right)]
    if all(s.holds(fact) for fact in unknown):
        for fact in unknown:
            assume(s, fact)
