"""Finds the part of a stage that one iteration of its parent reads.

Each index of a read is an origin, made of the loops outside, plus an offset made of those inside.
The footprint is then a box. Where the two do not come apart, as under a fused axis, or where a box
would be mostly holes, it is instead laid out along the inner loops themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from hopsack.ir.index import ZERO, Condition, Index, total
from hopsack.ir.points import values_taken
from hopsack.ir.target import VECTOR_BYTES


@dataclass(frozen=True, eq=False)
class Use:
    """One read of a stage, with the guards of the statement that makes it."""

    indices: tuple[Index, ...]
    guards: tuple[Condition, ...]
    branch: tuple[Condition, ...] = ()
    """The read's own guards, as in one piece of a concatenation."""


@dataclass(frozen=True, eq=False)
class Box:
    """A footprint that is a rectangle of the stage, of a fixed `shape`, starting at `origin`."""

    origin: tuple[Index, ...]
    shape: tuple[int, ...]

    def coordinates(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(value - start for value, start in zip(indices, self.origin, strict=True))


@dataclass(frozen=True, eq=False)
class Gathering:
    """A footprint that is not a box: the elements at `indices`, for every value of the inner `symbols`."""

    indices: tuple[Index, ...]
    symbols: tuple[Index, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(symbol.hi + 1 for symbol in self.symbols)

    def coordinates(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        return self.symbols


def footprint(
    uses: Sequence[Use], sizes: Sequence[Index], inner: Sequence[str], *, needs_box: bool
) -> Box | Gathering:
    """The part of a stage of these `sizes` that `uses` read in one iteration of its parent.

    `inner` names the symbols that vary within that iteration, outermost first.
    """
    reads = [[(use.indices[axis], use.guards + use.branch) for use in uses] for axis in range(len(sizes))]
    ranges = [_range(along, set(inner), needs_box) for along in reads]
    whole = [found or (ZERO, max(size.hi, 1)) for found, size in zip(ranges, sizes, strict=True)]
    box = Box(tuple(origin for origin, _ in whole), tuple(extent for _, extent in whole))
    if needs_box or len({use.indices for use in uses}) > 1:
        return box
    indices = uses[0].indices
    leaves = {name: leaf for value in indices for name, leaf in value.leaves().items()}
    gathering = Gathering(indices, tuple(leaves[name] for name in inner if name in leaves))
    return box if all(ranges) and prod(box.shape) <= prod(gathering.shape) else gathering


def _range(
    reads: Sequence[tuple[Index, Sequence[Condition]]], inner: set[str], needs_box: bool
) -> tuple[Index, int] | None:
    """The origin and the extent along one axis, if all reads agree on an origin.

    Where the rows of a box have different heads, it has room for the longest.
    """
    origins, lows, highs = set(), [], []
    for value, guards in reads:
        offset, origin = value.partition(inner)
        if not (offset + head_in(offset) if needs_box else offset).symbols <= inner:
            return None
        static = [guard for guard in guards if guard.symbols <= inner and guard.symbols & offset.symbols]
        taken = values_taken(offset, static) if static else None
        lo, hi = (taken[0], taken[-1]) if taken else (offset.lo, offset.hi)
        origins.add(origin - origin.constant)
        lows.append(origin.constant + lo)
        highs.append(origin.constant + hi)
    return (origins.pop() + min(lows), max(highs) - min(lows) + 1) if len(origins) == 1 else None


def head_in(value: Index) -> Index:
    """What `peel` has taken off a position, which is a small remainder."""
    negative = (Index.term(atoms, -factor) for atoms, factor in value.terms if factor < 0)
    return total(x for x in negative if x.terms[0][0][0].op == "mod" and x.hi < VECTOR_BYTES)
