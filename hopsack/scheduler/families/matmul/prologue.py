"""Describes the arrays that a step along K reads beside plain operands: packed weights, zeros and scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hopsack.ir.graph.nodes import position
from hopsack.ir.target import VECTOR_BYTES, WGMMA_M
from hopsack.ir.tile.expressions import reads
from hopsack.scheduler.analysis.indirect import is_gather
from hopsack.scheduler.analysis.packed import Along, Reading, fix_divisors, readings_of
from hopsack.scheduler.analysis.products import Dimensions, source_of
from hopsack.scheduler.analysis.scaled import ScaledSum
from hopsack.scheduler.analysis.subgraphs import is_needed
from hopsack.scheduler.families.common.arrays import Side, Strided, strided
from hopsack.scheduler.families.matmul.traits import PACKED_DEPTH, SIDES, Shrunk
from hopsack.scheduler.primitives.absorb import is_absorbed, written_out
from hopsack.scheduler.primitives.stage import Stage, schedule_of
from hopsack.scheduler.primitives.windows import is_stored


@dataclass(frozen=True, eq=False)
class Boxed:
    """An array of which each step reads a box that TMA can load."""

    stage: Stage
    long: Along
    k: Along
    layout: Strided

    @property
    def is_k_major(self) -> bool:
        return self.layout.contiguous == self.k.axis

    @property
    def shrunk(self) -> Shrunk:
        return Shrunk(self.stage.dtype.itemsize, self.long.pace.ratio, self.k.pace.ratio)


@dataclass(frozen=True, eq=False)
class Prologue:
    """How an operand can be computed in registers."""

    raw: Boxed
    """The array that holds most of its bits."""
    scales: tuple[Boxed, ...]
    """The smaller arrays that can ride in the ring. The threads load any others themselves."""
    gathers_scales: bool
    """Whether the threads would load some array for each element."""

    @property
    def period(self) -> int:
        """What a tile's K must be a multiple of."""
        is_packed = self.raw.long.pace.ratio * self.raw.k.pace.ratio > 1
        return max(self.raw.k.pace.period, PACKED_DEPTH if is_packed else 1)


def prologue_of(operand: Stage, long: int, k: int, shifted: int | None) -> Prologue | None:
    """`long` and `k` are axes of the operand. Tiles may start anywhere along the axis `shifted`."""
    if not is_absorbed(operand):
        return None
    fix_divisors(body := written_out(operand))
    full = [x for x in readings_of(body, long, k) if x.is_full]
    boxes = [box for x in full if (box := _boxed(x, None if shifted is None else shifted == k))]
    raw = max(boxes, key=lambda box: box.shrunk.bytes, default=None)
    if raw is None or WGMMA_M % raw.long.pace.period or raw.k.pace.period > PACKED_DEPTH * 4:
        return None
    if not _has_whole_rows(raw, WGMMA_M, PACKED_DEPTH):
        return None
    others = [x for x in full if x.array is not raw.stage]
    if any(x.is_dense and x.is_box for x in others):
        return None
    scales = (x for x in boxes if x is not raw and _can_ride(x, WGMMA_M))
    return Prologue(raw, tuple(scales), any(x.is_dense for x in others))


def _boxed(reading: Reading, is_k_shifted: bool | None) -> Boxed | None:
    """`is_k_shifted` says along which axis tiles start anywhere, if they do along either."""
    array, long, k = reading.array, reading.long, reading.k
    if not (reading.is_box and long and k and long.axis != k.axis and is_stored(array)):
        return None
    layout, shifted = (
        strided(array, (k.axis, long.axis)),
        None if is_k_shifted is None else (long, k)[is_k_shifted],
    )
    row = k if layout.contiguous == k.axis else long
    if not layout.fits_tma or row is shifted or (shifted and shifted.pace.period > 1):
        return None
    return None if row.start.divisor * array.dtype.itemsize % VECTOR_BYTES else Boxed(array, long, k, layout)


def _has_whole_rows(box: Boxed, length: int, depth: int) -> bool:
    """Whether the rows of a tile of this size, and of its multiples, are multiples of 16 bytes."""
    pace, extent = (box.k.pace, max(depth, box.k.pace.period)) if box.is_k_major else (box.long.pace, length)
    return extent % pace.period == 0 and extent // pace.ratio * box.stage.dtype.itemsize % VECTOR_BYTES == 0


def _can_ride(box: Boxed, length: int) -> bool:
    return not box.is_k_major and box.k.pace.elements == 1 and _has_whole_rows(box, length, 1)


@dataclass(frozen=True, eq=False)
class Scale:
    """A stage by which a scaled sum multiplies the product of a step."""

    stage: Stage
    readers: tuple[Stage, ...]
    block: int
    """How much of K a step is."""
    fine: tuple[Side, ...] = ()
    """The sides along which it changes every few elements."""
    side: Side | None = None
    box: Boxed | None = None
    """If it can ride in the ring, how it lies along that side."""

    @property
    def shrunk(self) -> Shrunk:
        assert self.box
        return self.box.shrunk._replace(k=self.block)


def scales_of(total: Stage, found: ScaledSum, dimensions: Dimensions) -> Sequence[Scale]:
    """Those that can be cached, so that they are on their way while the step's wgmmas run."""
    s, inside = schedule_of(total), [total]

    def is_inside(stage: Stage) -> bool:
        is_own = all(reader in inside or not is_needed(reader) for reader in s.readers_of(stage))
        if is_taken := is_own and is_absorbed(stage) and not is_gather(stage):
            inside.append(stage)
        return is_taken or stage in inside

    body, scales, blocks = written_out(total, is_inside), {}, len(total.axes)
    for read in reads([body]):
        if (stage := source_of(read)) is not found.product and position(blocks) in set(read.indices):
            scales[stage] = Scale(
                stage,
                tuple(dict.fromkeys(x for x in inside if stage in x.producers)),
                found.block,
            )
    for side, long in zip(SIDES, (dimensions.m, dimensions.n), strict=True):
        other = position(dimensions.m + dimensions.n - long)
        for reading in readings_of(body, long, blocks):
            is_own = not any(
                other.symbols & x.symbols
                for read in reads([body])
                if read.source is reading.array
                for x in read.indices
            )
            if reading.array in scales and reading.long and reading.long.pace.ratio < WGMMA_M:
                scales[reading.array] = replace(
                    scales[reading.array], fine=(*scales[reading.array].fine, side)
                )
            box = _boxed(reading, False if dimensions.groups and side == "m" else None)
            if reading.array in scales and is_own and box and box.k.pace.period == 1 and _can_ride(box, 8):
                scales[box.stage] = replace(scales[box.stage], side=side, box=box)
    return list(scales.values())
