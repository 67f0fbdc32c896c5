"""Schedules the matrix products that tensor cores cannot take: float32, float64, integers and bools.

    for tile of the result (block), warp, lane:
      for slice of K:                            a ring keeps the next slices in flight
        a_shared[k][m], b_shared[k][n] = ...     turned on the way in, if K is contiguous
        for k: 8 + 8 elements from shared memory, 16 bytes at a time; 64 multiply-adds

A thread's elements are runs of 4, a warp apart, so a warp's 4 x 8 lanes load neighbouring words.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ONE, Index
from hopsack.ir.instructions import cp_async
from hopsack.ir.target import BANK_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from hopsack.ir.tile.expressions import Apply, Read, uncast
from hopsack.scheduler.analysis.powers import ceil_div
from hopsack.scheduler.analysis.segment import Link, Segment, elements, links_of, loops_along, pair_roots
from hopsack.scheduler.analysis.streams import assume_multiple
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.queries import body_of, is_contraction, is_reduction
from hopsack.scheduler.primitives.stage import Stage, decisions_of, schedule_of
from hopsack.scheduler.primitives.windows import window_of

DEPTH = 16
STAGES = 3
LANES = (4, 8)
RUN = 4
_THINNEST = 8
"""With fewer rows or columns, memory is the limit, and a product is scheduled as a reduction."""


@dataclass(frozen=True)
class Tiling:
    warps: tuple[int, int]
    runs: tuple[int, int]
    """That each thread has, along M and N."""
    efficiency: float
    """Roughly the share of its instructions that multiply."""

    @property
    def tile(self) -> tuple[int, int]:
        m, n = (
            warps * runs * lanes * RUN
            for warps, runs, lanes in zip(self.warps, self.runs, LANES, strict=True)
        )
        return m, n

    @property
    def threads(self) -> int:
        return prod(self.warps) * WARP


TILINGS = (
    Tiling((4, 2), (2, 2), 0.90),
    Tiling((2, 2), (2, 2), 0.86),
    Tiling((4, 1), (1, 2), 0.78),
    Tiling((2, 2), (1, 1), 0.62),
    Tiling((2, 1), (1, 1), 0.55),
)


@dataclass(frozen=True, eq=False)
class Matrices:
    """Which axes of a product are tiled, by number; any others are a batch, or outer loops of its sum."""

    a: Link
    b: Link
    m: int
    n: int
    k: int


def matrices_of(stage: Stage) -> Matrices | None:
    """None unless `stage` is a product whose operands are each used often enough to be worth tiling."""
    body, s = body_of(stage), schedule_of(stage)
    is_product = is_contraction(stage) or (isinstance(body, Apply) and body.function == "bitwise_and")
    if not (
        is_reduction(stage) and is_product and body and all(isinstance(uncast(x), Read) for x in body.args)
    ):
        return None
    a, b = links_of(stage)
    sizes = [s.example(axis.extent) for axis in stage.axes + stage.reduce_axes]
    in_a, in_b = ({at for at in range(len(sizes)) if _axis_of(link, at) is not None} for link in (a, b))
    kept, summed = set(range(len(stage.axes))), set(range(len(stage.axes), len(sizes)))
    choices = kept & in_a - in_b, kept & in_b - in_a, summed & in_a & in_b
    if not all(choices) or 0 in sizes:
        return None
    m, n, k = (max(axes, key=lambda at: (sizes[at], at)) for axes in choices)
    return Matrices(a, b, m, n, k) if min(sizes[m], sizes[n]) >= _THINNEST and sizes[k] > 1 else None


def _axis_of(link: Link, at: int) -> int | None:
    """The axis of an operand along which the product's axis `at` runs."""
    found = [axis for axis, value in enumerate(link.indices) if position(at).name in value.symbols]
    return found[0] if len(found) == 1 else None


def choose_tiling(stage: Stage, matrices: Matrices) -> tuple[Tiling, int]:
    """The tiling under which the busiest multiprocessor ends first, and its number of tiles."""
    s = schedule_of(stage)
    m, n = (s.example(stage.shape[at]) for at in (matrices.m, matrices.n))

    def tiles(tiling: Tiling) -> int:
        return elements(stage) // (m * n) * ceil_div(m, tiling.tile[0]) * ceil_div(n, tiling.tile[1])

    def time(tiling: Tiling) -> float:
        return ceil_div(tiles(tiling), s.target.multiprocessors) * prod(tiling.tile) / tiling.efficiency

    words = ceil_div(stage.dtype.itemsize, BANK_BYTES)
    best = min((tiling for tiling in TILINGS if words == 1 or prod(tiling.runs) < 4), key=time)
    return best, tiles(best)


def schedule_plain_matmul(segment: Segment) -> None:
    s, leader = segment.schedule, pair_roots(segment)
    ((product, at),) = segment.products.items()
    matrices = matrices_of(product)
    assert matrices
    tiling, tiles = choose_tiling(product, matrices)

    parts = []
    for side, number in enumerate((matrices.m, matrices.n)):
        (axis,) = loops_along(leader, segment.roots[leader], [at[number]])
        assume_multiple(s, axis.extent, RUN)
        rest, element = leader.split(axis, RUN)
        rest, lane = leader.split(rest, LANES[side])
        rest, run = leader.split(rest, tiling.runs[side])
        parts.append((*leader.split(rest, tiling.warps[side]), lane, run, element))
    blocks, warps, lanes, (m_run, n_run), (m_element, n_element) = zip(*parts, strict=True)
    inside = [*blocks, *warps, *lanes, m_run, m_element, n_run, n_element]
    batch = [loop for loop in leader.loops if loop not in inside]
    leader.reorder(*batch, *inside)
    for loop in (*batch, *blocks):
        leader.bind(loop, "block")
    for loop in (*warps, *lanes):
        leader.bind(loop, "thread")
    leader.unroll(m_run).unroll(m_element).unroll(n_run).vectorize(n_element)

    k = (product.axes + product.reduce_axes)[matrices.k]
    for link in (matrices.a, matrices.b):
        assume_multiple(s, link.source.shape[_axis_of(link, matrices.k) or 0], DEPTH)
    k_slice, term = product.split(k, DEPTH)
    outer = [axis for axis in product.reduce_axes if axis is not k]
    product.compute_at(leader, lanes[1]).reorder(*outer, k_slice, term, *product.axes).unroll(term)

    shared = []
    for side, number in enumerate((matrices.m, matrices.n)):
        link = links_of(product)[side]
        tile = s.cache_read(link.source, "shared", readers=[product])
        own, summed = (tile.axes[_axis_of(link, at) or 0] for at in (number, matrices.k))
        _load_tile(tile, own, summed, tiling.tile[side], tiling.threads)
        shared.append(tile.compute_at(product, k_slice))
        s.cache_read(tile, "register", readers=[product]).compute_at(product, term)
    s.circular_buffer(shared, stages=STAGES if all(decisions_of(tile).instruction for tile in shared) else 2)
    s.notes.append(
        f"{product} cannot use tensor cores, so {tiling.threads} threads multiply tiles of {tiling.tile} in "
        f"registers: of the sizes tried, these {tiles:,} tiles load the multiprocessors most evenly."
    )


def _load_tile(tile: Stage, own: Axis, summed: Axis, extent: int, threads: int) -> None:
    """Coalesced whichever axis is contiguous. The padding keeps a turned copy free of bank conflicts."""
    s, itemsize, window = schedule_of(tile), tile.dtype.itemsize, window_of(tile)
    others = [axis for axis in tile.axes if axis not in (own, summed)]
    strides: dict[Axis, Index] = dict(zip(tile.axes, window.strides, strict=True)) if window else {}
    is_turned = strides[summed] is ONE if window else summed is tile.axes[-1]
    tile.set_layout(order=[*others, summed, own], padding=RUN * is_turned)
    if is_turned:
        fast, slow, width, lanes = summed, own, 1, min(SECTOR_BYTES // itemsize, DEPTH)
    else:
        width = assume_multiple(s, own.extent, VECTOR_BYTES // itemsize) if strides.get(own) is ONE else 1
        fast, slow, lanes = own, summed, min(extent // width, threads)
    fast, element = tile.split(fast, width)
    fast_step, fast_thread = tile.split(fast, lanes)
    slow_step, slow_thread = tile.split(slow, min(threads // lanes, extent if is_turned else DEPTH))
    tile.reorder(*others, slow_thread, fast_thread, slow_step, fast_step, element)
    tile.bind(slow_thread, "thread").bind(fast_thread, "thread").unroll(slow_step).unroll(fast_step)
    if window and window.base.dtype is tile.dtype and itemsize >= BANK_BYTES:
        tile.tensorize((slow_step, fast_step, element), cp_async())
    else:
        tile.vectorize(element)
