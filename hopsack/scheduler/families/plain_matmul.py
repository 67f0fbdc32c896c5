"""Schedules the matrix products that tensor cores cannot take: float32, float64, integers and bools.

    for tile of the result (block), warp, lane:
      for slice of K:                            a ring keeps the next slices in flight
        a_shared[k][m], b_shared[k][n] = ...     transposed on the way in, if K is contiguous
        for k: 8 + 8 elements from shared memory, 16 bytes at a time; 64 multiply-adds

A thread's elements are runs of 4, a warp apart, so a warp's 4 x 8 lanes load neighbouring words.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from hopsack.ir.index import ONE, Index
from hopsack.ir.instructions import cp_async
from hopsack.ir.target import BANK_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from hopsack.scheduler.analysis.accesses import assume_multiple, assume_whole
from hopsack.scheduler.analysis.indirect import is_grouped_along_k
from hopsack.scheduler.analysis.powers import ceil_div
from hopsack.scheduler.analysis.products import (
    Dimensions,
    axis_in,
    dimensions_of,
    extents,
    factors,
    source_of,
)
from hopsack.scheduler.analysis.segment import Segment, loops_along
from hopsack.scheduler.analysis.sizes import is_length
from hopsack.scheduler.families.common.tile_walk import schedule_tables
from hopsack.scheduler.families.family import Candidate, Delegate, Family, Spread, chunk_for
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.region import Partial, Result
from hopsack.scheduler.primitives.stage import Stage, decisions_of, schedule_of
from hopsack.scheduler.primitives.windows import window_of

DEPTH = 16
SLOTS = 3
LANES = (4, 8)
RUN = 4
_THINNEST = 8
"""With fewer rows or columns, memory is the limit, and a product is scheduled as a reduction."""
_SHORTEST_PART = 256
"""A split sum gives each block at least this many terms."""


@dataclass(frozen=True)
class Tiling:
    warps: tuple[int, int]
    runs: tuple[int, int]
    """How many runs each thread has along M and along N."""
    efficiency: float
    """Roughly the share of its instructions that multiply."""

    @cached_property
    def tile(self) -> tuple[int, int]:
        m, n = (
            warps * runs * lanes * RUN
            for warps, runs, lanes in zip(self.warps, self.runs, LANES, strict=True)
        )
        return m, n

    @property
    def threads(self) -> int:
        return prod(self.warps) * WARP

    def count(self, m: int, n: int) -> int:
        """How many tiles cover a matrix."""
        return ceil_div(m, self.tile[0]) * ceil_div(n, self.tile[1])


TILINGS = (
    Tiling((4, 2), (2, 2), 0.90),
    Tiling((2, 2), (2, 2), 0.86),
    Tiling((4, 1), (1, 2), 0.78),
    Tiling((2, 2), (1, 1), 0.62),
    Tiling((2, 1), (1, 1), 0.55),
)


@dataclass(frozen=True)
class PlainParams:
    dimensions: Dimensions
    tiling: Tiling
    widths: tuple[int, ...]
    """How many elements of each operand a thread loads at once."""


class PlainMatmul(Family[PlainParams]):
    def tiles(self, fold: Stage) -> bool:
        """Whether the operands are each used often enough to be worth tiling."""
        found = dimensions_of(fold)
        return found is not None and schedule_of(fold).ask(
            _is_thick, fold.shape[found.m], fold.shape[found.n]
        )

    def spread(self, segment: Segment, *, is_normalising: bool) -> Spread | None:
        ((product, at),) = segment.reductions.items()
        dimensions = dimensions_of(product)
        assert dimensions
        if len(segment.folded or ()) > 1:
            return None
        chunk = _ask(_chunk, product, dimensions, extents(product)[dimensions.k])
        return Spread([at[dimensions.k]], chunk) if chunk else None

    def accepts(self, segment: Segment) -> bool:
        return any(map(self.tiles, segment.products))

    def objection(self, segment: Segment) -> str | None:
        """The product is the only fold, and the kernel's axes are its own."""
        (product, at), *others = segment.products.items()
        if others or segment.folded is not None:
            return f"{product} cannot share its tiles with another product or a reduction"
        if not segment.is_filled_by(product, at):
            return f"{product} does not lie along all of its axes"
        return super().objection(segment)

    def candidates(self, segment: Segment, pins: None) -> Iterator[Candidate[PlainParams]]:
        s, ((product, at),) = segment.schedule, segment.products.items()
        dimensions = dimensions_of(product)
        assert dimensions
        sides = list(zip(factors(product), (dimensions.m, dimensions.n), strict=True))
        wanted = [(segment.sizes[at[dimension]], RUN) for _, dimension in sides]
        wanted += [(source_of(read).shape[axis_in(read, dimensions.k)], DEPTH) for read, _ in sides]
        for size, multiple in wanted:
            if is_length(s, size):
                assume_whole(segment, size, multiple)
            else:
                assume_multiple(s, size, multiple)
        widths = tuple(
            _load_width(source_of(read), axis_in(read, dimension), axis_in(read, dimensions.k))
            for read, dimension in sides
        )
        tiling = _ask(_best_tiling, product, dimensions)
        note = (
            f"{product} cannot use tensor cores, so {tiling.threads} threads multiply tiles of {tiling.tile} "
            "in registers: of the sizes tried, these load the multiprocessors most evenly."
        )
        yield Candidate(PlainParams(dimensions, tiling, widths), [note])

    def schedule(self, segment: Segment, params: PlainParams, delegate: Delegate) -> Stage:
        s, leader, ((product, at),) = segment.schedule, segment.leader, segment.products.items()
        dimensions, tiling = params.dimensions, params.tiling
        parts = []
        for side, number in enumerate((dimensions.m, dimensions.n)):
            (axis,) = loops_along(leader, segment.roots[leader], [at[number]])
            groups, extent = dimensions.groups if side == 0 else None, tiling.tile[side]
            block, axis = leader.split_groups(axis, extent, groups.ends) if groups else (None, axis)
            rest, element = leader.split(axis, RUN)
            rest, lane = leader.split(rest, LANES[side])
            rest, run = leader.split(rest, tiling.runs[side])
            warp = (block, rest) if block else leader.split(rest, tiling.warps[side])
            parts.append((*warp, lane, run, element))
        schedule_tables(leader)
        blocks, warps, lanes, (m_run, n_run), (m_element, n_element) = zip(*parts, strict=True)
        inside = [*blocks, *warps, *lanes, m_run, m_element, n_run, n_element]
        batch = [loop for loop in leader.loops if loop not in inside]
        leader.reorder(*batch, *inside)
        for loop in (*batch, *blocks):
            leader.bind(loop, "block")
        for loop in (*warps, *lanes):
            leader.bind(loop, "thread")
        leader.unroll(m_run).unroll(m_element).unroll(n_run).vectorize(n_element)

        k = (product.axes + product.reduce_axes)[dimensions.k]
        if is_grouped_along_k(product):
            product.skip(k)
        k_slice, term = product.split(k, DEPTH)
        outer = [axis for axis in product.reduce_axes if axis is not k]
        product.compute_at(leader, lanes[1]).reorder(*outer, k_slice, term, *product.axes).unroll(term)

        shared = []
        for side, number in enumerate((dimensions.m, dimensions.n)):
            read = factors(product)[side]
            tile = s.cache_read(source_of(read), "shared", readers=[product])
            own, summed = (tile.axes[axis_in(read, at)] for at in (number, dimensions.k))
            _load_tile(
                tile, own, summed, extent=tiling.tile[side], threads=tiling.threads, width=params.widths[side]
            )
            shared.append(tile.compute_at(product, k_slice))
            s.cache_read(tile, "register", readers=[product]).compute_at(product, term)
        s.circular_buffer(shared, stages=SLOTS if all(decisions_of(x).instruction for x in shared) else 2)
        return leader


def _is_thick(m: int, n: int) -> bool:
    return min(m, n) >= _THINNEST


def _ask(question: Callable[..., Result], product: Stage, dimensions: Dimensions, *more: Index) -> Result:
    """Asks a question that takes the arguments of `_best_tiling`, and then `more`."""
    s, shape = schedule_of(product), product.shape
    batch = prod((size for at, size in enumerate(shape) if at not in (dimensions.m, dimensions.n)), start=ONE)
    settings = s.target.multiprocessors, product.dtype.itemsize
    return s.ask(Partial(question, settings), batch, shape[dimensions.m], shape[dimensions.n], *more)


def _best_tiling(multiprocessors: int, itemsize: int, batch: int, m: int, n: int) -> Tiling:
    """Of the tilings whose sums fit in registers, that with which the busiest multiprocessor ends first."""

    def time(tiling: Tiling) -> float:
        return ceil_div(batch * tiling.count(m, n), multiprocessors) * prod(tiling.tile) / tiling.efficiency

    return min((x for x in TILINGS if itemsize <= BANK_BYTES or prod(x.runs) < 4), key=time)


def _chunk(multiprocessors: int, itemsize: int, batch: int, m: int, n: int, k: int) -> int | None:
    """How many terms each part of a split sum takes, if the tiles are too few to fill the GPU."""
    tiles = batch * _best_tiling(multiprocessors, itemsize, batch, m, n).count(m, n)
    if tiles >= multiprocessors or k <= _SHORTEST_PART:
        return None
    return max(chunk_for(k, tiles, multiprocessors), _SHORTEST_PART)


def _load_width(operand: Stage, own: int, summed: int) -> int:
    """Only an operand that is contiguous along its `own` axis, M or N, is loaded in vectors."""
    window = window_of(operand)
    if window is None or window.strides[summed] is ONE or window.strides[own] is not ONE:
        return 1
    return assume_multiple(schedule_of(operand), operand.shape[own], VECTOR_BYTES // operand.dtype.itemsize)


def _load_tile(tile: Stage, own: Axis, summed: Axis, *, extent: int, threads: int, width: int) -> None:
    """Loads coalesce whichever axis is contiguous. Padding keeps a transposing copy off bank conflicts."""
    itemsize, window = tile.dtype.itemsize, window_of(tile)
    others = [axis for axis in tile.axes if axis not in (own, summed)]
    strides: dict[Axis, Index] = dict(zip(tile.axes, window.strides, strict=True)) if window else {}
    is_transposed = strides[summed] is ONE if window else summed is tile.axes[-1]
    tile.set_layout(order=[*others, summed, own], padding=RUN * is_transposed)
    if is_transposed:
        fast, slow, lanes = summed, own, min(SECTOR_BYTES // itemsize, DEPTH)
    else:
        fast, slow, lanes = own, summed, min(extent // width, threads)
    fast, element = tile.split(fast, width)
    fast_step, fast_thread = tile.split(fast, lanes)
    slow_step, slow_thread = tile.split(slow, min(threads // lanes, extent if is_transposed else DEPTH))
    tile.reorder(*others, slow_thread, fast_thread, slow_step, fast_step, element)
    tile.bind(slow_thread, "thread").bind(fast_thread, "thread").unroll(slow_step).unroll(fast_step)
    if window and window.base.dtype is tile.dtype and itemsize >= BANK_BYTES:
        tile.tensorize((slow_step, fast_step, element), cp_async())
    else:
        tile.vectorize(element)
