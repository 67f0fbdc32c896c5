"""What sets of choices come to: who holds which part of a tile, and what that takes.

`Geometries` works this out for thousands of sets at once, and `Geometry` is one row of it.
wgmma's own M and N are called rows and columns here, since `swap` makes them the product's N and M.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from hopsack.ir.instructions import WGMMA
from hopsack.ir.target import (
    MULTIPROCESSOR_REGISTERS,
    RESERVED_SHARED_BYTES,
    SWIZZLES,
    VECTOR_BYTES,
    WARPGROUP,
    Target,
)
from hopsack.ir.tile.layouts import widest_box
from hopsack.ir.tile.shared_memory import (
    RENDEZVOUS_MBARRIERS,
    padded_bytes,
    ring_mbarriers,
    size_block,
)
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from hopsack.scheduler.families.matmul.traits import SIDES, Side, Traits

Column: TypeAlias = Any
"""An array with an entry for each geometry, or a number that stands for them all."""

_WIDEST_CHUNK = 192
"""A wider share is promoted in two halves, so that its partial sums fit beside its totals."""
STORE_SLOTS = 2
EXTRA_SLOTS = 2
PARTIAL_PADDING = 4
"""Elements that keep a warp's stores of float32 partial sums off each other's banks."""
MIXED_PADDING = 8
"""The same for the tile whose columns an epilogue mixes."""
_TOTALS_BYTES = 1024
SUM_BYTES = 4
"""Sums are float32 or int32."""
_RESERVED_REGISTERS = 32
"""What each thread of two or more consumers leaves to the producer, and keeps for addresses and counters."""
_FEW_SUMS = 32
_ENOUGH_SLOTS = 4
"""A ring is not made shorter than this for the sake of fitting twice."""
_LIGHT_ACCUMULATORS = 64
"""With no more sums than this in a thread, the registers of a multiprocessor hold two blocks."""


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Every choice but those that the loads make, as in `MatmulParams`, and what they come to."""

    tile: tuple[int, int, int]
    swap: bool
    warpgroups: int
    pingpong: bool
    cluster: tuple[int, int]
    split_k: int
    split_k_through: str | None
    store: str
    epilogue_load: str | None
    warp_specialized: bool
    persistent: bool
    smem_swizzle: int | None
    stages: int

    # These follow from the choices, and `Geometries` describes them.
    promotes: bool
    share: tuple[int, int]
    chunk: int
    fragment_depth: int
    piece: int
    store_slots: int
    partial_padding: int
    stage_bytes: int
    shared_bytes: int

    @property
    def sides(self) -> tuple[Side, Side]:
        """The product's sides that lie along wgmma's rows and along its columns."""
        return ("n", "m") if self.swap else ("m", "n")

    @property
    def in_cluster(self) -> bool:
        return self.split_k_through == "cluster"

    @property
    def in_workspace(self) -> bool:
        return self.split_k_through in ("workspace", "stream")

    @property
    def streams(self) -> bool:
        return self.split_k_through == "stream"

    def extent(self, side: Side) -> int:
        return self.tile[side == "n"]

    def receivers(self, side: Side) -> int:
        """How many blocks read the same tile of a side's operand."""
        return self.cluster[side == "m"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Geometries:
    """A table with a row for each geometry. The columns are as in `MatmulParams`, with "" for None."""

    traits: Traits
    warp_specialized: bool
    smem_swizzle: int | None

    m: Column
    n: Column
    k: Column
    """These three are the tile."""
    down: Column
    across: Column
    """These two are the cluster."""
    swap: Column
    warpgroups: Column
    pingpong: Column
    split_k: Column
    split_k_through: Column
    store: Column
    epilogue_load: Column
    persistent: Column
    stages: Column

    def __len__(self) -> int:
        return len(self.m)

    def _columns(self) -> dict[str, Column]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type == "Column"}

    def __getitem__(self, rows: Any) -> Geometries:
        """The rows that a mask or a list of positions selects."""
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def __add__(self, other: Geometries) -> Geometries:
        joined: dict[str, Column] = {
            name: np.concatenate([x, getattr(other, name)]) for name, x in self._columns().items()
        }
        return replace(self, **joined)

    def row(self, at: int) -> Geometry:
        def of(*columns: Column) -> Any:
            values = tuple(column.item(at) for column in columns)
            return values if values[1:] else values[0]

        return Geometry(
            tile=of(self.m, self.n, self.k),
            swap=of(self.swap),
            warpgroups=of(self.warpgroups),
            pingpong=of(self.pingpong),
            cluster=of(self.down, self.across),
            split_k=of(self.split_k),
            split_k_through=of(self.split_k_through) or None,
            store=of(self.store),
            epilogue_load=of(self.epilogue_load) or None,
            warp_specialized=self.warp_specialized,
            persistent=of(self.persistent),
            smem_swizzle=self.smem_swizzle,
            stages=of(self.stages),
            promotes=self.traits.promotes,
            share=of(*self.share),
            chunk=of(self.chunk),
            fragment_depth=of(self.fragment_depth),
            piece=of(self.piece),
            store_slots=of(self.store_slots),
            partial_padding=of(self.partial_padding),
            stage_bytes=of(self.stage_bytes),
            shared_bytes=of(self.size.bytes),
        )

    # The tile and its parts

    def extent(self, side: Side) -> Column:
        return self.m if side == "m" else self.n

    def along_columns(self, side: Side | None) -> Column:
        """Whether a side of the product lies along wgmma's columns."""
        return (self.swap == (side == "m")) & (side is not None)

    def receivers(self, side: Side) -> Column:
        """How many blocks read the same tile of a side's operand."""
        return self.across if side == "m" else self.down

    def row_bytes(self, side: Side) -> Column:
        """The length of an operand's tile along its contiguous axis."""
        operand = self.traits.operand(side)
        itemsize, long, k = operand.array
        return (self.k // k if operand.k_major else self.extent(side) // long) * itemsize

    def lines(self, side: Side) -> Column:
        """How many such rows the tile has."""
        operand = self.traits.operand(side)
        return self.extent(side) // operand.array.long if operand.k_major else self.k // operand.array.k

    def read_bytes(self, side: Side) -> Column:
        """How much of such a row one wgmma's operand may span. Warpgroups share out the columns."""
        operand, row = self.traits.operand(side), self.row_bytes(side)
        if operand.k_major:
            return row
        return np.where(
            self.along_columns(side), np.gcd(self.share[1], self.chunk) * operand.array.itemsize, row
        )

    def strip(self, side: Side) -> Column:
        """The bytes of a strip of an operand's tile."""
        return for_each(_strip_bytes, -(-self.read_bytes(side) // VECTOR_BYTES) * VECTOR_BYTES)

    @cached_property
    def rows(self) -> Column:
        return np.where(self.swap, self.n, self.m)

    @cached_property
    def columns(self) -> Column:
        return np.where(self.swap, self.m, self.n)

    @cached_property
    def grid(self) -> tuple[Column, Column]:
        """How many warpgroups share the tile along the rows, and how many along the columns."""
        down = np.where(self.rows % (WGMMA.m * self.warpgroups) == 0, self.warpgroups, 1)
        return down, self.warpgroups // down

    @cached_property
    def share(self) -> tuple[Column, Column]:
        """The rows and columns of one warpgroup."""
        return self.rows // self.grid[0], self.columns // self.grid[1]

    @cached_property
    def consumers(self) -> Column:
        return self.warpgroups * (1 + self.pingpong)

    @cached_property
    def chunk(self) -> Column:
        """The columns that are promoted at a time."""
        columns = self.share[1]
        return np.where((columns > _WIDEST_CHUNK) & (columns % 16 == 0), columns // 2, columns)

    @cached_property
    def accumulators(self) -> Column:
        """How many registers of one thread hold sums, their scales, or fragments of A."""
        traits, (rows, columns) = self.traits, self.share
        sums = (rows * columns + WGMMA.m * self.chunk * traits.promotes) * traits.products
        sums += sum(self.along_columns(side) for side in traits.fine_scales) * columns * WARPGROUP // 4
        computed = np.where(self.swap, *(x.number * x.in_registers for x in traits.operands[::-1]))
        rows = WGMMA.m if traits.promotes else rows
        return (sums + rows * self.fragment_depth * traits.itemsize // 4 * computed) // WARPGROUP

    @cached_property
    def fragment_depth(self) -> Column:
        """How much of K a prologue computes at a time. Few sums leave room for more."""
        traits, (rows, columns) = self.traits, self.share
        is_light = rows * columns * traits.products <= _FEW_SUMS * WARPGROUP
        depth = SWIZZLES[-1] // traits.itemsize * (1 + (is_light & (rows * traits.products == WGMMA.m)))
        return np.where((self.k % depth > 0) | traits.promotes, self.k, depth)

    # The epilogue

    @cached_property
    def in_cluster(self) -> Column:
        return self.split_k_through == "cluster"

    @cached_property
    def in_workspace(self) -> Column:
        return (self.split_k_through == "workspace") | self.streams

    @cached_property
    def streams(self) -> Column:
        return self.split_k_through == "stream"

    @property
    def blocks(self) -> Column:
        """How many blocks a cluster has."""
        return self.down * self.across * np.where(self.in_cluster, self.split_k, 1)

    @property
    def reads_along_columns(self) -> Column:
        """Whether the kernel has an epilogue of its own that reads an array along wgmma's N."""
        reads = (any(side in sides for _, sides, _ in self.traits.extras) for side in SIDES)
        return (self.split_k == 1) & np.where(self.swap, *reads)

    def of_stored(self, figure: Callable[[tuple[tuple[int, Side | None, bool], ...]], Column]) -> Column:
        """A figure of what each kernel stores: the results, or partial sums for another kernel to finish."""
        partial_sums: tuple[int, Side, bool] = SUM_BYTES, "n", self.traits.workspace_fits_tma
        in_workspace = figure((partial_sums,) * self.traits.products)
        return np.where(self.in_workspace, in_workspace, figure(self.traits.results))

    @cached_property
    def piece(self) -> Column:
        """The columns that the epilogue takes at a time, 64 rows of them."""
        columns = self.chunk if self.traits.promotes else self.share[1]

        def pieces(row_bytes: int) -> Column:
            return self.of_stored(
                lambda stored: for_each(
                    partial(_piece, tuple(x[0] for x in stored), self.smem_swizzle, row_bytes), columns
                )
            )

        piece = pieces(SWIZZLES[-1])
        for row_bytes in SWIZZLES[-2:0:-1] if self.traits.temporaries else ():
            piece = np.where(self.is_crowded(piece), pieces(row_bytes), piece)
        return piece

    def is_crowded(self, piece: Column) -> Column:
        """Whether the temporaries of pieces with so many columns would not fit beside the sums."""
        temporaries = piece * WGMMA.m // WARPGROUP * self.traits.temporaries * (self.split_k == 1)
        room = MULTIPROCESSOR_REGISTERS // WARPGROUP // np.maximum(self.consumers, 2) - _RESERVED_REGISTERS
        return (temporaries > 0) & (self.accumulators + temporaries > room)

    @cached_property
    def store_slots(self) -> Column:
        is_one_piece = (self.share[0] == WGMMA.m) & (self.share[1] == self.piece)
        return np.where(self.persistent | ~is_one_piece, STORE_SLOTS, 1)

    @cached_property
    def loaded_extras(self) -> list[tuple[Column, int, bool]]:
        """For each input of the epilogue: where TMA brings it, its itemsize, and whether it is a matrix."""
        by_tma, found = self.epilogue_load == "tma", []
        for itemsize, sides, contiguous in self.traits.extras:
            loads = (is_loadable(sides, contiguous, columns) for columns in SIDES)
            found.append((by_tma & np.where(self.swap, *loads), itemsize, len(sides) == 2))
        return found

    @cached_property
    def loads_extras(self) -> Column:
        """Whether TMA brings any input of the epilogue."""
        return np.any([is_loaded for is_loaded, _, _ in self.loaded_extras], axis=0)

    @cached_property
    def partial_padding(self) -> Column:
        """The elements that pad each row of the partial sums in a cluster."""
        return PARTIAL_PADDING * (1 + self.along_columns(self.traits.row_side))

    # Shared memory

    @cached_property
    def stage_bytes(self) -> Column:
        """The bytes of one slot of the operands' ring. Tiles of whole groups of 8 rows need no padding."""
        total = 0
        for side in SIDES:
            operand = self.traits.operand(side)
            total += operand.number * self.lines(side) * self.row_bytes(side)
            for itemsize, long, k in operand.scales:
                total += padded_bytes(self.extent(side) // long * np.maximum(self.k // k, 1) * itemsize)
        return total

    @cached_property
    def epilogue_bytes(self) -> Column:
        """The bytes of the shared tiles that are used after the sum: partial sums, or results and inputs."""
        row, rows = (self.m, self.n) if self.traits.row_side == "m" else (self.n, self.m)
        partial_sums = self.traits.products * padded_bytes(rows * (row + self.partial_padding) * SUM_BYTES)
        piece = WGMMA.m * self.piece
        slots = np.where(self.store == "tma", self.store_slots, self.store == "staged")
        total = piece * self.of_stored(lambda stored: sum(x[0] for x in stored)) * slots * self.consumers
        for is_loaded, itemsize, is_full in self.loaded_extras:
            if is_full:
                slot = piece * self.warpgroups * itemsize
            else:
                slot = for_each(partial(_vector_bytes, itemsize), self.columns)
            total = total + is_loaded * EXTRA_SLOTS * slot
        total = np.where(self.in_cluster, partial_sums, total)
        if self.traits.span:  # the whole tile, and room for the totals of its reductions
            tile = self.m * (self.n + MIXED_PADDING) * self.traits.results[0][0]
            total = total + padded_bytes(tile) + _TOTALS_BYTES
        return total

    def size_with(self, slots: Column, limit: int, *, overlapping: bool = True) -> Any:
        """The block's shared memory, with so many slots in the operands' ring."""
        ways, ring = 1 + self.pingpong, slots * self.stage_bytes
        mbarriers: Column = ring_mbarriers(slots, ways=ways, specialized=self.warp_specialized)
        mbarriers += RENDEZVOUS_MBARRIERS * (self.in_cluster & self.warp_specialized)
        for kind in (False, True):  # vectors share one ring, and matrices another
            has_ring = np.any(
                [is_loaded for is_loaded, _, full in self.loaded_extras if full == kind], axis=0
            )
            mbarriers += has_ring * ring_mbarriers(EXTRA_SLOTS, ways=ways, specialized=True)
        both = ring + self.epilogue_bytes
        # A block that has only one tile can keep its partial sums where the operands were.
        reuses_ring = self.in_cluster & ~self.persistent & overlapping
        overlapped: Column = np.where(reuses_ring, np.maximum(ring, self.epilogue_bytes), both)
        return size_block(side_by_side=both, overlapped=overlapped, mbarriers=mbarriers, limit=limit)

    @cached_property
    def size(self) -> Any:
        """The `BlockSize`, whose fields are columns."""
        return self.size_with(self.stages, self.traits.target.shared_bytes)

    def with_most_stages(self) -> Geometries:
        """These geometries with no more slots than fit, and at least one."""
        fitting = self.stages + np.minimum(self.size.spare // self.stage_bytes, 0)
        return replace(self, stages=np.maximum(fitting, 1))

    @property
    def _half_the_memory(self) -> int:
        return self.traits.target.shared_bytes // 2 - RESERVED_SHARED_BYTES

    @property
    def fits_twice(self) -> Column:
        """Whether a multiprocessor has room for the next kernel's block too, which can then start early."""
        is_light = (self.consumers == 1) & (self.accumulators <= _LIGHT_ACCUMULATORS)
        return is_light & (self.size.bytes <= self._half_the_memory)

    def in_half_the_memory(self) -> Geometries:
        """Those that fit twice only with fewer slots, and then have enough of them."""
        large = self[(self.consumers == 1) & ~self.fits_twice]
        spare = large.size_with(large.stages, self._half_the_memory, overlapping=False).spare
        smaller = replace(large, stages=large.stages + spare // large.stage_bytes)
        return smaller[(smaller.stages >= _ENOUGH_SLOTS) & smaller.fits_twice]


def resident_blocks(target: Target, cluster: int) -> int:
    """How many blocks run at once, in clusters of this many."""
    fitting = sum(size // cluster for size in target.gpcs) * cluster
    return max(fitting, cluster) if cluster > 2 else target.multiprocessors


def useful_slots(slots: Column, steps: Column, persistent: Column) -> Column:
    """A block that sums one tile has no use for more slots than it has steps, give or take a power of two."""
    return np.where(persistent, slots, np.minimum(slots, np.exp2(np.ceil(np.log2(steps)))))


def is_loadable(sides: str, contiguous: Side | None, columns: Side) -> bool:
    """Whether TMA can bring an input of the epilogue. A vector along the rows is two numbers a thread."""
    return contiguous is not None and columns in sides


def for_each(function: Callable[[int], int], column: Column) -> Column:
    """Applies a function of one number to a column, which has few distinct ones."""
    values, places = distinct(column)
    return np.array([function(value) for value in values.tolist()], int)[places]


def distinct(numbers: Column) -> tuple[Column, Column]:
    """The small numbers that occur in an array, in order, and where each of its entries is among them."""
    found = np.flatnonzero(np.bincount(numbers.ravel()))
    return found, np.searchsorted(found, numbers)


@lru_cache(maxsize=1024)
def _piece(itemsizes: tuple[int, ...], swizzle: int | None, row_bytes: int, columns: int) -> int:
    if not itemsizes:
        return columns
    itemsize, least = max(itemsizes), max(8, VECTOR_BYTES // min(itemsizes))
    widest = max(row_bytes // itemsize, least, 16)
    widths = [width for width in range(least, columns + 1, least) if columns % width == 0] or [columns]
    if swizzle:
        widths = [width for width in widths if width * itemsize % swizzle == 0] or widths
    swizzled = [width for width in widths if width in (widest, widest // 2)]
    # Rows of an odd number of 16-byte chunks need no swizzle, and go in one box.
    return max(
        swizzled
        or [width for width in widths if width == 16 or (width < 2 * widest and width // 8 % 2)]
        or widths[:1]
    )


@lru_cache(maxsize=256)
def _strip_bytes(row_bytes: int) -> int:
    """A strip is as wide as its swizzle, or 16 bytes without one."""
    return swizzle_for(bank_conflicts([row_bytes], 1)) or VECTOR_BYTES


def _vector_bytes(itemsize: int, length: int) -> int:
    """What a vector takes that TMA loads. One that is too ragged for TMA is not legal."""
    strip = length if length * itemsize % VECTOR_BYTES else widest_box(length, itemsize)
    return length // strip * padded_bytes(strip * itemsize)
