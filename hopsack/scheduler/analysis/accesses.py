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
class Access:
    """An array that a kernel loads or stores."""

    array: Stage
    at: Position
    steps: dict[Index, int]
    """How many elements apart its neighbours are along each axis of the segment, in the example."""

    @staticmethod
    def of(segment: Segment, array: Stage, at: Position) -> Access:
        s = segment.schedule
        offset = dot(at, [ONE * s.example(stride) for stride in strides_of(array)])
        origin = {name: 0 for name in offset.symbols if name not in s.symbols}
        steps = {
            axis: s.example(offset.substitute(origin | {axis.name: 1}) - offset.substitute(origin))
            for axis in segment.sizes
        }
        return Access(array, at, steps)

    @property
    def axes(self) -> list[Index]:
        """The axes of the segment that it varies along."""
        return [axis for axis in self.steps if any(axis.name in value.symbols for value in self.at)]

    def order(self, axes: Iterable[Index]) -> list[Index]:
        """`axes` from the longest step to the shortest."""
        return sorted(axes, key=lambda axis: -(abs(self.steps[axis]) or inf))


def accesses_of(segment: Segment) -> list[Access]:
    """The stores, the leader's first, and then the loads."""
    roots = sorted(segment.roots.items(), key=lambda root: root[0] is not segment.leader)
    loads = [(stage, at) for stage, at in segment.reach() if segment.loads(stage)]
    return [Access.of(segment, *visit) for visit in (*roots, *loads)]


def largest_accesses(segment: Segment, accesses: Sequence[Access]) -> list[Access]:
    """The accesses with the most elements, which the kernel's speed depends on."""
    counts = [segment.count(axis for axis in access.axes if access.steps[axis]) for access in accesses]
    return [access for access, count in zip(accesses, counts, strict=True) if count == max(counts)]


def vector_width(segment: Segment, accesses: Sequence[Access], groups: Sequence[Sequence[Index]]) -> int:
    """How many elements a thread should take in a row, if the axes of each group are fused into a loop.

    The row lies along the last group, and the first of the largest accesses sets its length. This
    records the facts that such accesses need.
    """
    s, along = segment.schedule, groups[-1]
    largest = largest_accesses(segment, accesses)
    running = [access for access in accesses if along and access.steps[along[-1]] == 1]
    width = VECTOR_BYTES // max(
        x.array.dtype.itemsize for x in [x for x in largest if x in running] or largest
    )
    for access in accesses:
        assume_dense(s, access, groups)
    if largest[0] not in running:
        return 1
    if assume_multiple(s, segment.sizes[along[-1]], width) < width:
        assume_multiple(s, product(segment.sizes[axis] for axis in along), width)
    for access in running:
        for size, stride, at in zip(access.array.shape, strides_of(access.array), access.at, strict=True):
            if stride is ONE:
                assume_multiple(s, size, width)
                assume_multiple(s, at.partition(at.symbols - s.symbols.keys())[1], width)
    while width > 1 and not _is_vector(segment, largest[0], along, width):
        width //= 2
    return width


def _is_vector(segment: Segment, access: Access, axes: Sequence[Index], width: int) -> bool:
    resolve = segment.schedule.facts.knowledge.resolve

    def offset(element: int) -> Index:
        rest, values = SymbolKind.SEGMENT.symbol("vector") * width + element, {}
        for axis in reversed(axes[1:]):
            size = resolve(segment.sizes[axis])
            values[axis.name], rest = rest % size, rest // size
        at = [resolve(value).substitute(values | {axes[0].name: rest}) for value in access.at]
        return dot(at, strides_of(access.array))

    itemsize, first = access.array.dtype.itemsize, offset(0)
    alignment = gcd(address_of(access.array).divisor, first.divisor * itemsize)
    return offset(width - 1) is first + width - 1 and alignment % (width * itemsize) == 0


def assume(s: Schedule, condition: Condition) -> None:
    """Records a fact, unless it is known."""
    known = Condition.of(condition.op, s.facts.knowledge.resolve(condition.index)).always
    if not known and condition not in s.facts.recorded:
        s.assume(condition)


@dataclass(frozen=True, eq=False)
class Multiple:
    """A number that divides some size, as long as the `facts` hold."""

    divisor: int
    facts: tuple[Condition, ...] = ()

    def record(self, s: Schedule) -> int:
        """Records the facts, and returns the divisor."""
        for fact in self.facts:
            assume(s, fact)
        return self.divisor


def assume_multiple(s: Schedule, value: Index, most: int) -> int:
    """Tries to record that `value` is a multiple of its example's gcd with `most`; returns what is known."""
    return find_multiple(s, value, most).record(s)


def find_multiple(s: Schedule, value: Index, most: int) -> Multiple:
    """The example's gcd with `most`, if facts can make `value` a multiple of it, and else what is known."""
    wanted = gcd(s.example(value), most)
    known = gcd(s.facts.knowledge.resolve(value).divisor, most)
    if known >= wanted:
        return Multiple(known)
    leaves = sorted(value.leaves().values(), key=str)
    for chosen in (*([leaf] for leaf in leaves), leaves):
        multiple = wanted
        while multiple <= wanted * _MOST_DIVISOR and all(s.example(leaf) % multiple == 0 for leaf in chosen):
            if value.substitute({leaf.name: leaf * multiple for leaf in chosen}).divisor % wanted == 0:
                return Multiple(wanted, tuple(leaf % multiple == 0 for leaf in chosen))
            multiple *= 2
    return Multiple(known)


def assume_exactly(s: Schedule, value: Index) -> None:
    for leaf in sorted(value.leaves().values(), key=str):
        assume(s, leaf == s.example(leaf))


def assume_dense(s: Schedule, access: Access, groups: Sequence[Sequence[Index]]) -> None:
    """Where one loop runs across two axes of an array that has no gap between them, saves dividing it."""
    array = access.array
    if not is_passed(array):
        return
    loop_of = {axis.name: group[0].name for group in groups for axis in group}
    loops = [{loop_of.get(name, name) for name in at.symbols - s.symbols.keys()} for at in access.at]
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
