"""What a set of choices comes to: who holds which part of a tile, what it takes, and whether it can be.

wgmma's own M and N are called rows and columns here, since `swap` makes them the product's N and M.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import gcd

from hopsack.ir.instructions import WGMMA
from hopsack.ir.target import PORTABLE_CLUSTER, RESERVED_SHARED_BYTES, SWIZZLES, VECTOR_BYTES, WARPGROUP
from hopsack.ir.tile.layouts import SWIZZLE_ROWS, widest_box
from hopsack.ir.tile.shared_memory import (
    RENDEZVOUS_MBARRIERS,
    BlockSize,
    padded_bytes,
    ring_mbarriers,
    size_block,
)
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from hopsack.scheduler.families.matmul.problem import SIDES, OperandTraits, Side, Traits

PROMOTION_DEPTH = 128
"""The most of K over which the tensor cores sum fp8 products before those are added in float32."""
_WIDEST_CHUNK = 192
"""A wider share is promoted in two halves, so that its partial sums fit beside its totals."""
STORE_SLOTS = 2
EXTRA_SLOTS = 2
PARTIAL_PADDING = 4
"""Elements that keep a warp's stores of float32 partial sums off each other's banks."""
_SUM_BYTES = 4
"""Sums are float32 or int32."""
_ENOUGH_SLOTS = 4
"""A ring is not made shorter than this for the sake of fitting twice."""
_LIGHT_ACCUMULATORS = 64
"""With no more sums than this in a thread, the registers of a multiprocessor hold two blocks."""
MOST_ACCUMULATORS = 208
"""The most sums that a thread holds, which leaves it some registers for addresses and counters."""
_ACCUMULATOR_LIMITS = {1: MOST_ACCUMULATORS, 2: MOST_ACCUMULATORS, 3: 96, 4: 64}
"""For each number of consumer warpgroups, what their share of the registers leaves for sums."""
_ARITHMETIC_REGISTERS = 16
"""What an epilogue needs besides the sums if it computes, or stores more than one result."""
_ADDRESS_REGISTERS = 48
"""What the sums must leave free if threads, and not TMA, access global memory."""
_STAGING_REGISTERS = 80
"""What an epilogue needs that passes its results through shared memory to plain stores."""


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Every choice but those that the loads make; the fields are as in `MatmulParams`."""

    traits: Traits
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
    stages: int = 0

    @property
    def sides(self) -> tuple[Side, Side]:
        """The product's sides that lie along wgmma's rows and along its columns."""
        return ("n", "m") if self.swap else ("m", "n")

    def extent(self, side: Side) -> int:
        return self.tile[side == "n"]

    def operand(self, side: Side) -> OperandTraits:
        return self.traits.operands[side == "n"]

    def row_bytes(self, side: Side) -> int:
        """The length of an operand's tile along its contiguous axis."""
        operand = self.operand(side)
        return (self.tile[2] if operand.k_major else self.extent(side)) * operand.itemsize

    def strip(self, side: Side) -> int:
        """The bytes of a strip of an operand's tile. A warpgroup takes whole strips of its columns."""
        operand, row = self.operand(side), self.row_bytes(side)
        if side == self.sides[1] and not operand.k_major:
            row = gcd(self.share[1], self.chunk) * operand.itemsize
        return _strip_bytes(row)

    def receivers(self, side: Side) -> int:
        """How many blocks read the same tile of a side's operand."""
        return self.cluster[side == "m"]

    @property
    def rows(self) -> int:
        return self.extent(self.sides[0])

    @property
    def columns(self) -> int:
        return self.extent(self.sides[1])

    @cached_property
    def grid(self) -> tuple[int, int]:
        """How many warpgroups share the tile along the rows, and how many along the columns."""
        down = self.warpgroups if self.rows % (WGMMA.m * self.warpgroups) == 0 else 1
        return down, self.warpgroups // down

    @cached_property
    def share(self) -> tuple[int, int]:
        """The rows and columns of one warpgroup."""
        return self.rows // self.grid[0], self.columns // self.grid[1]

    @property
    def consumers(self) -> int:
        return self.warpgroups * (2 if self.pingpong else 1)

    @property
    def chunk(self) -> int:
        """The columns that are promoted at a time."""
        columns = self.share[1]
        return columns // 2 if columns > _WIDEST_CHUNK and columns % 16 == 0 else columns

    @property
    def accumulators(self) -> int:
        """How many registers of one thread hold sums, or fragments of A."""
        promoted = self.share[0] * self.chunk * self.traits.promotes
        fragments = (
            self.share[0]
            * self.tile[2]
            * self.traits.itemsize
            // 4
            * self.operand(self.sides[0]).in_registers
        )
        return ((self.share[0] * self.share[1] + promoted) * self.traits.products + fragments) // WARPGROUP

    @property
    def in_cluster(self) -> bool:
        return self.split_k_through == "cluster"

    @property
    def stored(self) -> tuple[tuple[int, Side | None, bool], ...]:
        """What this kernel stores: the results, or partial sums for another kernel to finish."""
        return (
            ((_SUM_BYTES, "n", self.traits.n * _SUM_BYTES % VECTOR_BYTES == 0),) * self.traits.products
            if self.split_k_through == "workspace"
            else self.traits.results
        )

    @cached_property
    def piece(self) -> int:
        """The columns that the epilogue takes at a time, 64 rows of them."""
        columns = self.chunk if self.traits.promotes else self.share[1]
        itemsize = max(size for size, _, _ in self.stored)
        least = max(8, VECTOR_BYTES // min(size for size, _, _ in self.stored))
        widest = max(SWIZZLES[-1] // itemsize, least, 16)
        widths = [width for width in range(least, columns + 1, least) if columns % width == 0] or [columns]
        if self.smem_swizzle:
            widths = [width for width in widths if width * itemsize % self.smem_swizzle == 0] or widths
        swizzled = [width for width in widths if width in (widest, widest // 2)]
        # Rows of an odd number of 16-byte chunks need no swizzle, and go in one box.
        return max(
            swizzled
            or [width for width in widths if width == 16 or (width < 2 * widest and width // 8 % 2)]
            or widths[:1]
        )

    def is_loaded(self, sides: str, contiguous: Side | None) -> bool:
        """Whether TMA brings an input of the epilogue. A vector along the rows is two numbers a thread."""
        return self.epilogue_load == "tma" and contiguous is not None and self.sides[1] in sides

    @cached_property
    def stage_bytes(self) -> int:
        """The bytes of one slot of the operands' ring. Tiles of whole groups of 8 rows need no padding."""
        return sum(
            s.count * self.extent(side) * self.tile[2] * s.itemsize
            for side, s in zip(SIDES, self.traits.operands, strict=True)
        )

    def partial_padding(self, side: Side) -> int:
        """The elements that pad each row of the partial sums, if those are contiguous along `side`."""
        return PARTIAL_PADDING * (1 if side == self.sides[0] else 2)

    @property
    def _loaded_extras(self) -> list[tuple[int, bool]]:
        """The itemsize of each input of the epilogue that TMA brings, and whether it is a full matrix."""
        return [
            (itemsize, len(sides) == 2)
            for itemsize, sides, contiguous in self.traits.extras
            if self.is_loaded(sides, contiguous)
        ]

    @cached_property
    def epilogue_bytes(self) -> int:
        """The bytes of the shared tiles that are used after the sum: partial sums, or results and inputs."""
        if self.in_cluster:
            side = self.stored[0][1] or "n"
            row, rows = (
                self.extent(side) + self.partial_padding(side),
                self.extent("m" if side == "n" else "n"),
            )
            return self.traits.products * padded_bytes(rows * row * _SUM_BYTES)
        piece = WGMMA.m * self.piece
        slots = {"tma": self.store_slots, "staged": 1, "direct": 0}[self.store]
        staged = sum(piece * itemsize for itemsize, _, _ in self.stored) * slots * self.consumers
        return staged + EXTRA_SLOTS * sum(
            piece * self.warpgroups * itemsize if is_full else _vector_bytes(self.columns, itemsize)
            for itemsize, is_full in self._loaded_extras
        )

    @property
    def _pieces_adjoin(self) -> bool:
        """Whether the pieces that the warpgroups finish at one time make up one box."""
        return self.warpgroups == 1 or self.share == (WGMMA.m, self.columns)

    @property
    def store_slots(self) -> int:
        return STORE_SLOTS if self.persistent or self.share != (WGMMA.m, self.piece) else 1

    def _size(self, slots: int, limit: int, *, overlapping: bool = True) -> BlockSize:
        """The block's shared memory, with so many slots in the operands' ring."""
        ways, ring = self.consumers // self.warpgroups, slots * self.stage_bytes
        mbarriers = ring_mbarriers(slots, ways=ways, specialized=self.warp_specialized)
        mbarriers += RENDEZVOUS_MBARRIERS * (self.in_cluster and self.warp_specialized)
        extra_rings = len({is_full for _, is_full in self._loaded_extras})
        mbarriers += extra_rings * ring_mbarriers(EXTRA_SLOTS, ways=ways, specialized=True)
        both = ring + self.epilogue_bytes
        overlapped = max(ring, self.epilogue_bytes) if overlapping and self._may_reuse_ring else both
        return size_block(side_by_side=both, overlapped=overlapped, mbarriers=mbarriers, limit=limit)

    @property
    def _may_reuse_ring(self) -> bool:
        """A block that has only one tile can keep its partial sums where the operands were."""
        return self.in_cluster and not self.persistent

    @cached_property
    def size(self) -> BlockSize:
        return self._size(self.stages, self.traits.target.shared_bytes)

    @property
    def shared_bytes(self) -> int:
        """What the kernel will be launched with."""
        return self.size.bytes

    def with_most_stages(self, most: int) -> Geometry:
        """This geometry with as many slots as fit, from 1 to `most`."""
        spare = self._size(most, self.traits.target.shared_bytes).spare
        return replace(self, stages=max(most + min(spare // self.stage_bytes, 0), 1))

    @property
    def _half_the_memory(self) -> int:
        return self.traits.target.shared_bytes // 2 - RESERVED_SHARED_BYTES

    @property
    def fits_twice(self) -> bool:
        """Whether a multiprocessor has room for the next kernel's block too, which can then start early."""
        is_light = self.consumers == 1 and self.accumulators <= _LIGHT_ACCUMULATORS
        return is_light and self.shared_bytes <= self._half_the_memory

    def in_half_the_memory(self) -> Geometry | None:
        """This geometry with fewer slots, if that makes it fit twice and leaves enough of them."""
        if self.consumers > 1 or self.fits_twice:
            return None
        spare = self._size(self.stages, self._half_the_memory, overlapping=False).spare
        smaller = replace(self, stages=self.stages + spare // self.stage_bytes)
        return smaller if smaller.stages >= _ENOUGH_SLOTS and smaller.fits_twice else None

    def objection(self) -> str | None:
        """Why these choices cannot be carried out, if they cannot."""
        return self._of_tile() or self.objection_to_sharing() or self._of_memory()

    def _of_tile(self) -> str | None:
        traits, columns, depth = self.traits, self.share[1], self.tile[2]
        names = [side.upper() for side in self.sides]
        step = WGMMA.n_step(columns, traits.is_integer)
        if self.rows % WGMMA.m:
            return f"the tile's {names[0]} must be a multiple of {WGMMA.m}, unless swap makes it wgmma's N"
        if self.columns % self.grid[1] or not WGMMA.takes_n(columns, traits.is_integer):
            return (
                f"each of {self.warpgroups} warpgroups needs a multiple of {step} of the tile's {names[1]}, "
                f"up to {WGMMA.most_n}"
            )
        if depth * traits.itemsize % WGMMA.k_bytes:
            return f"the tile's K must be a multiple of {WGMMA.k_bytes // traits.itemsize}"
        if traits.promotes and depth > PROMOTION_DEPTH:
            return f"fp8 sums drift unless they are added in float32 at least every {PROMOTION_DEPTH} of K"
        limit = self._room_for_sums()
        if self.accumulators > limit:
            return (
                f"each thread would hold {self.accumulators} sums; {self.consumers} warpgroups have room "
                f"for {limit}"
            )
        if self.operand(self.sides[1]).in_registers:
            return f"only wgmma's A can pass through registers, so this prologue needs swap={not self.swap}"
        return None

    def _room_for_sums(self) -> int:
        """A thread's registers, less those that its epilogue is known to need."""
        traits = self.traits
        spare = 0
        if traits.operations or self.in_cluster or len(self.stored) > 1:
            spare = _ARITHMETIC_REGISTERS
        if (self.store != "tma" or self.epilogue_load == "direct") and not self.in_cluster:
            spare = _STAGING_REGISTERS if self.store == "staged" else _ADDRESS_REGISTERS
        if not all(operand.by_tma for operand in traits.operands):  # the loading warpgroup keeps more
            spare = max(spare, _ADDRESS_REGISTERS)
        if self.consumers > 2:
            spare = max(spare - _ARITHMETIC_REGISTERS, 0) // 2
        return _ACCUMULATOR_LIMITS.get(self.consumers, 0) - spare

    def objection_to_sharing(self) -> str | None:
        blocks = self.cluster[0] * self.cluster[1] * (self.split_k if self.in_cluster else 1)
        if blocks > PORTABLE_CLUSTER:
            return f"a cluster has at most {PORTABLE_CLUSTER} blocks, not {blocks}"
        if (self.split_k > 1) != (self.split_k_through is not None):
            return "split_k_through goes with a split_k above 1"
        if self.pingpong and (not self.persistent or not self.warp_specialized or self.in_cluster):
            return "pingpong needs persistent and warp_specialized, and no split of K across the cluster"
        if self.in_cluster and self.store != "direct":
            return 'a split of K across the cluster needs store="direct"'
        for side in self.sides:
            operand, receivers = self.operand(side), self.receivers(side)
            cut = self.extent(side) if operand.k_major else self.tile[2]
            if receivers > 1 and (not operand.by_tma or cut % (receivers * SWIZZLE_ROWS)):
                return (
                    f"to be multicast to {receivers} blocks, a tile must come by TMA in parts of "
                    f"{SWIZZLE_ROWS} rows"
                )
        return None

    def _of_memory(self) -> str | None:
        traits = self.traits
        for side in self.sides:
            row = self.row_bytes(side)
            if row % (self.smem_swizzle or VECTOR_BYTES):
                return (
                    f"{self.smem_swizzle or VECTOR_BYTES} bytes do not divide the {row}-byte rows of the "
                    f"{side.upper()} operand's tile"
                )
        if self.store == "tma" and not all(fits for _, _, fits in self.stored):
            return "TMA stores only rows whose start and length are multiples of 16 bytes"
        if self.store == "tma" and any(
            side == self.sides[1] and self.piece * size % VECTOR_BYTES for size, side, _ in self.stored
        ):
            return "TMA cannot store so narrow a tile"
        if self.epilogue_load and (self.split_k > 1 or not any(self.sides[1] in x[1] for x in traits.extras)):
            return "epilogue_load is for a kernel whose own epilogue reads an array along wgmma's N"
        if self.epilogue_load == "tma" and not (self._loaded_extras and self.warp_specialized):
            return 'epilogue_load="tma" needs warp_specialized, and an input that is aligned to 16 bytes'
        if any(
            self.piece * size % VECTOR_BYTES or (is_full and not self._pieces_adjoin)
            for size, is_full in self._loaded_extras
        ):
            return "TMA cannot load the epilogue's inputs for this tile"
        if self.size.spare < 0:
            most, limit = self.with_most_stages(self.stages), traits.target.shared_bytes
            advice = f"stages <= {most.stages} or " * (most.size.spare >= 0)
            return (
                f"{self.stages} stages need {limit - self.size.spare:,} bytes of shared memory with the "
                f"epilogue's; a block has {limit:,}. Use {advice}a smaller tile"
            )
        return None


@cache
def _strip_bytes(row_bytes: int) -> int:
    """A strip is as wide as its swizzle, or 16 bytes without one."""
    return swizzle_for(bank_conflicts([row_bytes], 1)) or VECTOR_BYTES


def _vector_bytes(length: int, itemsize: int) -> int:
    """What a vector takes that TMA loads. `objection` refuses one that is too ragged for TMA."""
    strip = length if length * itemsize % VECTOR_BYTES else widest_box(length, itemsize)
    return length // strip * padded_bytes(strip * itemsize)
