"""How a segment moves through global memory, and the facts that let it do so in wide vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import gcd, inf

from hopsack.ir.index import ONE, Condition, Index, product
from hopsack.ir.launch import stride_symbol
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import VECTOR_BYTES
from hopsack.ir.tile.layouts import dot
from hopsack.scheduler.analysis.segment import Position, Segment
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage
from hopsack.scheduler.primitives.windows import address_of, is_passed, strides_of

_MOST_DIVISOR = 16
"""A size such as n // 4 is a multiple of 8 only if n is one of 32."""


@dataclass(frozen=True, eq=False)
class Stream:
    """An array that a kernel loads or stores."""

    array: Stage
    at: Position
    steps: dict[Index, int]
    """How many elements apart its neighbours are along each axis of the segment, in the example."""

    @staticmethod
    def of(segment: Segment, array: Stage, at: Position) -> Stream:
        s = segment.schedule
        offset = dot(at, [ONE * s.example(stride) for stride in strides_of(array)])
        origin = {name: 0 for name in offset.symbols if name not in s.symbols}
        steps = {
            axis: s.example(offset.substitute(origin | {axis.name: 1}) - offset.substitute(origin))
            for axis in segment.sizes
        }
        return Stream(array, at, steps)

    @property
    def axes(self) -> list[Index]:
        """Those that it varies along."""
        return [axis for axis in self.steps if any(axis.name in value.symbols for value in self.at)]

    def order(self, axes: Iterable[Index]) -> list[Index]:
        """`axes` from the longest step to the shortest."""
        return sorted(axes, key=lambda axis: -(abs(self.steps[axis]) or inf))


def streams_of(segment: Segment) -> list[Stream]:
    """The stores, the leader's first, and then the loads."""
    roots = sorted(segment.roots.items(), key=lambda root: root[0] is not segment.leader)
    loads = [(stage, at) for stage, at in segment.reach() if segment.loads(stage)]
    return [Stream.of(segment, *visit) for visit in (*roots, *loads)]


def major(segment: Segment, streams: Sequence[Stream]) -> list[Stream]:
    """The streams with the most elements, which the kernel's speed depends on."""
    counts = [segment.count(axis for axis in stream.axes if stream.steps[axis]) for stream in streams]
    return [stream for stream, count in zip(streams, counts, strict=True) if count == max(counts)]


def vector_width(segment: Segment, streams: Sequence[Stream], groups: Sequence[Sequence[Index]]) -> int:
    """How many elements a thread should take in a row, if the axes of each group are fused into a loop.

    The row lies along the last group, and the first of the major streams sets its length. This
    records the facts that such accesses need.
    """
    s, along = segment.schedule, groups[-1]
    chief = major(segment, streams)
    running = [stream for stream in streams if along and stream.steps[along[-1]] == 1]
    width = VECTOR_BYTES // max(x.array.dtype.itemsize for x in [x for x in chief if x in running] or chief)
    for stream in streams:
        assume_dense(s, stream, groups)
    if chief[0] not in running:
        return 1
    if assume_multiple(s, segment.sizes[along[-1]], width) < width:
        assume_multiple(s, product(segment.sizes[axis] for axis in along), width)
    for stream in running:
        for size, stride, at in zip(stream.array.shape, strides_of(stream.array), stream.at, strict=True):
            if stride is ONE:
                assume_multiple(s, size, width)
                assume_multiple(s, at.partition(at.symbols - s.symbols.keys())[1], width)
    while width > 1 and not _is_vector(segment, chief[0], along, width):
        width //= 2
    return width


def _is_vector(segment: Segment, stream: Stream, axes: Sequence[Index], width: int) -> bool:
    resolve = segment.schedule.facts.knowledge.resolve

    def offset(element: int) -> Index:
        rest, values = SymbolKind.SEGMENT.symbol("vector") * width + element, {}
        for axis in reversed(axes[1:]):
            size = resolve(segment.sizes[axis])
            values[axis.name], rest = rest % size, rest // size
        at = [resolve(value).substitute(values | {axes[0].name: rest}) for value in stream.at]
        return dot(at, strides_of(stream.array))

    itemsize, first = stream.array.dtype.itemsize, offset(0)
    alignment = gcd(address_of(stream.array).divisor, first.divisor * itemsize)
    return offset(width - 1) is first + width - 1 and alignment % (width * itemsize) == 0


def assume(s: Schedule, condition: Condition) -> None:
    """Records a fact, unless it is known."""
    known = Condition.of(condition.op, s.facts.knowledge.resolve(condition.index)).always
    if not known and condition not in s.facts.recorded:
        s.assume(condition)


def assume_multiple(s: Schedule, value: Index, most: int) -> int:
    """Tries to record that `value` is a multiple of its example's gcd with `most`; returns what is known."""
    wanted = gcd(s.example(value), most)
    known = gcd(s.facts.knowledge.resolve(value).divisor, most)
    if known >= wanted:
        return known
    leaves = sorted(value.leaves().values(), key=str)
    for chosen in (*([leaf] for leaf in leaves), leaves):
        multiple = wanted
        while multiple <= wanted * _MOST_DIVISOR and all(s.example(leaf) % multiple == 0 for leaf in chosen):
            if value.substitute({leaf.name: leaf * multiple for leaf in chosen}).divisor % wanted == 0:
                for leaf in chosen:
                    assume(s, leaf % multiple == 0)
                return wanted
            multiple *= 2
    return known


def assume_exactly(s: Schedule, value: Index) -> None:
    for leaf in sorted(value.leaves().values(), key=str):
        assume(s, leaf == s.example(leaf))


def assume_dense(s: Schedule, stream: Stream, groups: Sequence[Sequence[Index]]) -> None:
    """Where one loop runs across two axes of an array that has no gap between them, saves dividing it."""
    array = stream.array
    if not is_passed(array):
        return
    loop_of = {axis.name: group[0].name for group in groups for axis in group}
    loops = [{loop_of.get(name, name) for name in at.symbols - s.symbols.keys()} for at in stream.at]
    strides = {
        axis: stride_symbol(array.name, axis) for axis, size in enumerate(array.shape) if s.example(size) > 1
    }
    dense: dict[int, Index] = {}
    step = ONE
    for axis in sorted(strides, key=lambda axis: s.example(strides[axis])):
        if s.example(strides[axis]) == s.example(step):
            dense[axis], step = step, step * array.shape[axis]
    for inner, outer in pairwise(dense):
        if loops[inner] & loops[outer]:
            for axis in (inner, outer):
                # A stride is known to be aligned, which must not be lost when sizes stand in for it.
                assume_multiple(s, dense[axis], VECTOR_BYTES // array.dtype.itemsize)
                assume(s, strides[axis] == dense[axis])
