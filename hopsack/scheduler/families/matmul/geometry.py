"""What a set of choices comes to: who holds which part of a tile, what it takes, and whether it can be.

wgmma's own M and N are called rows and columns here, since `swap` makes them the product's N and M.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

from hopsack.ir.target import (
    PORTABLE_CLUSTER,
    SWIZZLES,
    VECTOR_BYTES,
    WARPGROUP,
    WGMMA_K_BYTES,
    WGMMA_M,
    WGMMA_MAX_N,
    wgmma_n_step,
)
from hopsack.ir.tile.layouts import SWIZZLE_ROWS
from hopsack.scheduler.families.matmul.problem import SIDES, Side, Stream, Traits

PROMOTION_DEPTH = 128
STORE_SLOTS = 2
EXTRA_SLOTS = 2
PARTIAL_PADDING = 4
"""Elements that keep a warp's stores of float32 partial sums off each other's banks."""
_BARRIER_BYTES = 512
_LIGHT_ACCUMULATORS = 64
_PATTERN_BYTES = SWIZZLES[-1] * SWIZZLE_ROWS
MOST_ACCUMULATORS = 208
_ACCUMULATOR_LIMITS = {1: MOST_ACCUMULATORS, 2: MOST_ACCUMULATORS, 3: 96, 4: 64}
"""By the number of consumer warpgroups: what their share of the registers leaves for sums."""


@dataclass(frozen=True)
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
        """Those of the rows and of the columns."""
        return ("n", "m") if self.swap else ("m", "n")

    def extent(self, side: Side) -> int:
        return self.tile[side == "n"]

    def stream(self, side: Side) -> Stream:
        return self.traits.streams[side == "n"]

    def row_bytes(self, side: Side) -> int:
        """Of an operand's tile, along its contiguous axis."""
        stream = self.stream(side)
        return (self.tile[2] if stream.k_major else self.extent(side)) * stream.itemsize

    def strip(self, side: Side) -> int:
        """The widest swizzle that suits an operand's tile. A warpgroup takes whole strips of its columns."""
        stream, row = self.stream(side), self.row_bytes(side)
        if side == self.sides[1] and not stream.k_major:
            row = gcd(self.share[1], self.chunk) * stream.itemsize
        return gcd(row, SWIZZLES[-1])

    def receivers(self, side: Side) -> int:
        """How many blocks read the same tile of a side's operand."""
        return self.cluster[side == "m"]

    @property
    def rows(self) -> int:
        return self.tile[self.swap]

    @property
    def columns(self) -> int:
        return self.tile[not self.swap]

    @cached_property
    def grid(self) -> tuple[int, int]:
        """Warpgroups along the rows and along the columns."""
        down = self.warpgroups if self.rows % (WGMMA_M * self.warpgroups) == 0 else 1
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
        return columns // 2 if columns > 192 and columns % 16 == 0 else columns

    @property
    def accumulators(self) -> int:
        """Registers of one thread."""
        promoted = self.share[0] * self.chunk * self.traits.promotes
        fragments = (
            self.share[0] * self.tile[2] * self.traits.itemsize // 4 * self.stream(self.sides[0]).in_registers
        )
        return ((self.share[0] * self.share[1] + promoted) * self.traits.products + fragments) // WARPGROUP

    @property
    def in_cluster(self) -> bool:
        return self.split_k_through == "cluster"

    @property
    def stored(self) -> tuple[tuple[int, Side | None, bool], ...]:
        """What this kernel stores: the results, or partial sums for another kernel to finish."""
        return (
            ((4, "n", self.traits.n * 4 % VECTOR_BYTES == 0),) * self.traits.products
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
        return sum(
            s.count * _padded(self.extent(side) * self.tile[2] * s.itemsize)
            for side, s in zip(SIDES, self.traits.streams, strict=True)
        )

    @cached_property
    def epilogue_bytes(self) -> int:
        if self.in_cluster:
            return self.traits.products * _padded(
                4 * (self.rows * self.columns + max(self.tile[:2]) * PARTIAL_PADDING * 2)
            )
        piece = WGMMA_M * self.piece
        slots = {"tma": self.store_slots, "staged": 1, "direct": 0}[self.store]
        staged = sum(_padded(piece * itemsize) for itemsize, _, _ in self.stored) * slots * self.consumers
        return staged + sum(
            EXTRA_SLOTS
            * _padded(itemsize * (piece * self.warpgroups if len(sides) == 2 else self.columns), 128)
            for itemsize, sides, contiguous in self.traits.extras
            if self.is_loaded(sides, contiguous)
        )

    @property
    def _pieces_adjoin(self) -> bool:
        """Whether the pieces that the warpgroups finish at one time make up one box."""
        return self.warpgroups == 1 or self.share == (WGMMA_M, self.columns)

    @property
    def store_slots(self) -> int:
        return STORE_SLOTS if self.persistent or self.share != (WGMMA_M, self.piece) else 1

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * self.stage_bytes
        # A block that has only one tile can reuse the ring for its partial sums.
        reused = self.in_cluster and not self.persistent
        return (max(ring, self.epilogue_bytes) if reused else ring + self.epilogue_bytes) + _BARRIER_BYTES

    def with_most_stages(self, most: int) -> Geometry:
        fixed = 0 if self.in_cluster and not self.persistent else self.epilogue_bytes
        room = self.traits.target.shared_bytes - _BARRIER_BYTES - fixed
        return replace(self, stages=max(min(room // self.stage_bytes, most), 1))

    @property
    def fits_twice(self) -> bool:
        """Whether a multiprocessor has room for the next kernel's block too, which can then start early."""
        is_light = self.consumers == 1 and self.accumulators <= _LIGHT_ACCUMULATORS
        return is_light and self.shared_bytes <= self.traits.target.shared_bytes // 2 - _PATTERN_BYTES

    def in_half_the_memory(self) -> Geometry | None:
        """With fewer stages, if that makes it fit twice and leaves enough."""
        if self.consumers > 1 or self.fits_twice:
            return None
        spare = self.traits.target.shared_bytes // 2 - _PATTERN_BYTES - _BARRIER_BYTES - self.epilogue_bytes
        smaller = replace(self, stages=spare // self.stage_bytes)
        return smaller if smaller.stages >= 4 and smaller.fits_twice else None

    def objection(self) -> str | None:
        """Why these choices cannot be carried out, if they cannot."""
        return self._of_tile() or self.objection_to_sharing() or self._of_memory()

    def _of_tile(self) -> str | None:
        traits, columns, depth = self.traits, self.share[1], self.tile[2]
        names = [side.upper() for side in self.sides]
        step = wgmma_n_step(columns, traits.is_integer)
        if self.rows % WGMMA_M:
            return f"the tile's {names[0]} must be a multiple of {WGMMA_M}, unless swap makes it wgmma's N"
        if self.columns % self.grid[1] or columns % step or columns > WGMMA_MAX_N:
            return (
                f"each of {self.warpgroups} warpgroups needs a multiple of {step} of the tile's {names[1]}, "
                f"up to {WGMMA_MAX_N}"
            )
        if depth * traits.itemsize % WGMMA_K_BYTES:
            return f"the tile's K must be a multiple of {WGMMA_K_BYTES // traits.itemsize}"
        if traits.promotes and depth > PROMOTION_DEPTH:
            return f"fp8 sums drift unless they are added in float32 at least every {PROMOTION_DEPTH} of K"
        limit = self._room_for_sums()
        if self.accumulators > limit:
            return (
                f"each thread would hold {self.accumulators} sums; {self.consumers} warpgroups have room "
                f"for {limit}"
            )
        if self.stream(self.sides[1]).in_registers:
            return f"only wgmma's A can pass through registers, so this prologue needs swap={not self.swap}"
        return None

    def _room_for_sums(self) -> int:
        """A thread's registers, less those that its epilogue is known to need."""
        traits = self.traits
        spare = 0
        if traits.operations or self.in_cluster or len(self.stored) > 1:
            spare = 16
        if (self.store != "tma" or self.epilogue_load == "direct") and not self.in_cluster:
            spare = 80 if self.store == "staged" else 48
        if not all(stream.by_tma for stream in traits.streams):  # the loading warpgroup keeps more
            spare = max(spare, 48)
        if self.consumers > 2:
            spare = max(spare - 16, 0) // 2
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
            stream, receivers = self.stream(side), self.receivers(side)
            cut = self.extent(side) if stream.k_major else self.tile[2]
            if receivers > 1 and (not stream.by_tma or cut % (receivers * SWIZZLE_ROWS)):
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
        loaded = [
            (size, sides) for size, sides, contiguous in traits.extras if self.is_loaded(sides, contiguous)
        ]
        if self.epilogue_load and (self.split_k > 1 or not any(self.sides[1] in x[1] for x in traits.extras)):
            return "epilogue_load is for a kernel whose own epilogue reads an array along wgmma's N"
        if self.epilogue_load == "tma" and not (loaded and self.warp_specialized):
            return 'epilogue_load="tma" needs warp_specialized, and an input that is aligned to 16 bytes'
        if any(
            self.piece * size % VECTOR_BYTES or (len(sides) == 2 and not self._pieces_adjoin)
            for size, sides in loaded
        ):
            return "TMA cannot load the epilogue's inputs for this tile"
        if self.shared_bytes > traits.target.shared_bytes:
            most = self.with_most_stages(self.stages)
            advice = f"stages <= {most.stages} or " * (most.shared_bytes <= traits.target.shared_bytes)
            return (
                f"{self.stages} stages need {self.shared_bytes:,} bytes of shared memory with the "
                f"epilogue's; a block has {traits.target.shared_bytes:,}. Use {advice}a smaller tile"
            )
        return None


def _padded(size: int, unit: int = _PATTERN_BYTES) -> int:
    return -(-size // unit) * unit
