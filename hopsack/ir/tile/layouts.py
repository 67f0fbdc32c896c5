"""Where the elements of a tile live: in which thread and register, or at which shared address."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from hopsack.ir.index import ZERO, Condition, Index, symbol, total, undecided
from hopsack.ir.target import BANK_BYTES, BANKS, TMA_MAX_BOX, TMA_SHARED_ALIGNMENT, VECTOR_BYTES
from hopsack.ir.tile.shared_memory import padded_bytes

SWIZZLE_ROWS = 8
"""Every swizzle repeats after this many rows, which is also the height of a core matrix."""


@dataclass(frozen=True)
class Digit:
    """A symbol that ranges over the blocks of a cluster, over threads, or over one thread's elements.

    A digit of a rank or a thread has the value `id // stride % extent`, where `id` is that one's number.
    """

    symbol: Index
    unit: Literal["rank", "thread", "local"]
    stride: int = 1
    unrolled: bool = False

    @staticmethod
    def of(name: str, extent: int, unit: Literal["rank", "thread", "local"], stride: int = 1) -> Digit:
        return Digit(symbol(name, 0, extent - 1), unit, stride)

    @property
    def name(self) -> str:
        return self.symbol.name

    @property
    def extent(self) -> int:
        return self.symbol.hi + 1

    @property
    def span(self) -> int:
        return self.stride * self.extent

    def __str__(self) -> str:
        if self.unit == "local":
            return f"{self.name} < {self.extent}"
        return f"{self.name} = {self.unit}{f' // {self.stride}' if self.stride > 1 else ''} % {self.extent}"


def first_replica(digits: Iterable[Digit], who: Index) -> tuple[Condition, ...]:
    """Conditions on `who`, a thread or a rank, that pick one from each set that agrees on all `digits`."""
    conditions, span = [], 1
    for digit in sorted(digits, key=lambda digit: digit.stride):
        conditions.append(who % digit.stride < span)
        span = digit.span
    return undecided([*conditions, who < span])


@dataclass(frozen=True)
class Layout:
    """Deals the points of a tile out to threads: each tile axis as an index of `digits`.

    Threads that differ only outside the digits are replicas, and compute the same values. Where the
    digits outnumber the points, those that fail `primary` repeat another point.
    """

    digits: tuple[Digit, ...]
    """Local digits stand outermost first, which is the order of a thread's elements."""
    axes: Mapping[str, Index]
    primary: tuple[Condition, ...] = ()

    def of_unit(self, unit: str) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.unit == unit)

    def __str__(self) -> str:
        axes = ", ".join(f"{name} = {value}" for name, value in self.axes.items())
        return f"{axes} with {', '.join(map(str, self.digits))}" if axes else "one point"


@dataclass(frozen=True)
class RegisterLayout:
    """Which element of a register buffer each thread holds; the local digits number its registers."""

    digits: tuple[Digit, ...]
    coordinates: tuple[Index, ...]
    primary: tuple[Condition, ...] = ()
    valid: tuple[Condition, ...] = ()
    """A register holds its element only where all these conditions hold."""

    @property
    def local(self) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.unit == "local")

    @property
    def size(self) -> int:
        return prod(digit.extent for digit in self.local)

    @property
    def register(self) -> Index:
        return flatten([digit.symbol for digit in self.local], [digit.extent for digit in self.local])

    def __str__(self) -> str:
        return f"{list(self.coordinates)} with {', '.join(map(str, self.digits)) or 'no digits'}"


@dataclass(frozen=True)
class Storage:
    """What a schedule asks of a stage's layout in memory; see `Stage.set_layout`."""

    order: tuple[int, ...] | None = None
    padding: int = 0
    align: int = 1
    swizzle: int | None = None


@dataclass(frozen=True)
class SharedLayout:
    """A tile stored as [strip][row][element], where a strip is a cut along its contiguous axis.

    With a swizzle of S bytes, strips are S bytes wide, and 16-byte chunks trade places within
    their row as in the PTX manual's "Swizzling Modes": for 128, chunk c of row r is at `c ^ r % 8`.
    """

    shape: tuple[int, ...]
    itemsize: int
    order: tuple[int, ...]
    """The tile's axes in the order of memory, with the contiguous one last."""
    strip: int
    """Elements in one row of a strip."""
    padding: int = 0
    swizzle: int = 0

    @property
    def pitch(self) -> int:
        return self.strip + self.padding

    @property
    def rows(self) -> int:
        return prod(self.shape[axis] for axis in self.order[:-1])

    @property
    def strips(self) -> int:
        return -(-self.shape[self.order[-1]] // self.strip)

    @property
    def alignment(self) -> int:
        return max(self.swizzle * SWIZZLE_ROWS, TMA_SHARED_ALIGNMENT)

    @property
    def strip_size(self) -> int:
        return padded_bytes(self.rows * self.pitch * self.itemsize, self.alignment) // self.itemsize

    @property
    def size(self) -> int:
        """How many elements the tile takes, padding included."""
        return self.strips * self.strip_size

    def offset(self, coordinates: Sequence[Index], *, swizzled: bool = True) -> Index:
        """Where an element lies, counted in elements. TMA and wgmma take the offset before the swizzle."""
        if not coordinates:
            return ZERO
        *outer, inner = self.order
        row = flatten([coordinates[axis] for axis in outer], [self.shape[axis] for axis in outer])
        column = coordinates[inner]
        strip, column = (column // self.strip, column % self.strip) if self.strips > 1 else (ZERO, column)
        if self.swizzle and swizzled:
            chunk = VECTOR_BYTES // self.itemsize
            twist = row * self.swizzle // (BANKS * BANK_BYTES) % (self.swizzle // VECTOR_BYTES)
            column = (column % self.strip // chunk ^ twist) * chunk + column % chunk
        return strip * self.strip_size + row * self.pitch + column

    def __str__(self) -> str:
        details = {
            f"order {self.order}": True,
            f"strips of {self.strip}": self.strips > 1,
            f"padding {self.padding}": self.padding,
            f"swizzle {self.swizzle} B": self.swizzle,
        }
        return ", ".join(text for text, applies in details.items() if applies)


def widest_box(row: int, itemsize: int) -> int:
    """The strip, in elements, in which TMA moves unswizzled rows that are a multiple of 16 bytes."""
    step = VECTOR_BYTES // itemsize
    return next(width for width in range(min(row, TMA_MAX_BOX) // step * step, 0, -step) if row % width == 0)


def flatten(coordinates: Sequence[Index], shape: Sequence[int | Index]) -> Index:
    """The row-major position of `coordinates`."""
    flat = ZERO
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    return total(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))
