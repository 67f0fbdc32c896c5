"""Schedules what happens to a tile after its sum: reading the epilogue's inputs, and storing its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hopsack.ir.instructions import stmatrix, tma_load, tma_store
from hopsack.ir.target import VECTOR_BYTES, WARPGROUP, WGMMA_M
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for
from hopsack.scheduler.families.matmul.geometry import EXTRA_SLOTS, Geometry
from hopsack.scheduler.families.matmul.graph import ending_with
from hopsack.scheduler.families.matmul.problem import Extra, Problem, Result, Side
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, decisions_of, schedule_of


@dataclass(frozen=True, eq=False)
class Pieces:
    """The loops of the kernel's root from a warpgroup's share of a tile inwards."""

    root: Stage
    tile: Axis
    """The innermost loop around a whole tile."""
    piece: Axis
    inside: dict[Side, Axis]


def cache_extras(problem: Problem, geometry: Geometry) -> dict[Extra, Stage]:
    """Caches of the inputs that are read ahead of the epilogue, so that it waits for no memory."""
    s, caches = problem.schedule, {}
    for extra in problem.extras:
        by_tma = geometry.is_loaded("".join(extra.along), extra.contiguous)
        if by_tma or geometry.sides[1] not in extra.along:
            readers = [stage for stage in problem.epilogue.inside if extra.stage in stage.producers]
            caches[extra] = s.cache_read(extra.stage, "shared" if by_tma else "register", readers=readers)
    return caches


def place_extras(caches: dict[Extra, Stage], geometry: Geometry, pieces: Pieces) -> None:
    """Vectors are fetched once a tile, and full inputs piece by piece, each kind by a warp of its own."""
    s = schedule_of(pieces.root)
    rings: dict[Axis, list[Stage]] = {}
    for extra, cache in caches.items():
        is_full = len(extra.along) == 2
        loop = pieces.piece if is_full else pieces.tile
        cache.compute_at(pieces.root, loop)
        if decisions_of(cache).memory == "shared":
            assert extra.contiguous
            row = WGMMA_M if extra.contiguous == geometry.sides[0] else geometry.piece
            swizzle = swizzle_for(bank_conflicts([row], cache.dtype.itemsize)) if is_full else 0
            cache.set_layout(order=ending_with(cache, extra.along[extra.contiguous]), swizzle=swizzle)
            rings.setdefault(loop, []).append(cache.tensorize(cache.axes, tma_load()))
    for members in rings.values():
        s.warp_specialize(s.circular_buffer(members, stages=EXTRA_SLOTS))


def stage_results(
    results: Sequence[Result], readers: Sequence[Stage], geometry: Geometry
) -> tuple[dict[Result, Stage], list[Stage]]:
    """A shared tile for each result, and registers before it for those that `readers` need too."""
    if geometry.store == "direct":
        return {}, []
    s, stored, kept = schedule_of(results[0].stage), {result.stage for result in results}, []
    for stage in s.stages:
        if stage in stored and (others := [reader for reader in readers if stage in reader.producers]):
            kept.append(s.cache_write(stage, "register", readers=others))
    return {result: s.cache_write(result.stage, "shared") for result in results}, kept


def store_results(
    results: Sequence[Result], tiles: dict[Result, Stage], m: int, n: int, geometry: Geometry, pieces: Pieces
) -> None:
    """`m` and `n` are positions among the product's axes."""
    root, s = pieces.root, schedule_of(pieces.root)
    for result, tile in tiles.items():
        side = result.contiguous or "n"
        row_bytes = (WGMMA_M if side == geometry.sides[0] else geometry.piece) * tile.dtype.itemsize
        swizzle = geometry.smem_swizzle
        if swizzle is None or row_bytes % (swizzle or 1):
            swizzle = swizzle_for(bank_conflicts([row_bytes], 1)) if row_bytes % VECTOR_BYTES == 0 else 0
        tile.set_layout(order=ending_with(tile, result.axes[n if side == "n" else m]), swizzle=swizzle)
        tile.compute_at(root, pieces.piece)
        if tile.dtype.itemsize == 2:
            tile.tensorize(tile.axes, stmatrix())
    if geometry.store == "tma":
        s.circular_buffer(list(tiles.values()), stages=geometry.store_slots)
        for result in results:
            result.stage.tensorize(list(pieces.inside.values()), tma_store())
        return
    width = assume_whole_vectors(results, m, n, VECTOR_BYTES if geometry.store == "staged" else 0)
    if geometry.store == "staged":
        side = results[0].contiguous or "n"
        along, across = pieces.inside[side], pieces.inside["m" if side == "n" else "n"]
        runs, run = root.reorder(across, along).split(along, width)
        step, thread = root.split(root.fuse(across, runs), WARPGROUP)
        root.bind(thread, "thread").unroll(step).vectorize(run)


def assume_whole_vectors(results: Sequence[Result], m: int, n: int, widest: int) -> int:
    """Records that rows end on a vector of up to `widest` bytes, or on a pair. Returns its elements."""
    widths = []
    for result in results:
        itemsize = result.stage.dtype.itemsize
        widths.append(max(min(result.alignment, widest or 2 * itemsize, 8 * itemsize) // itemsize, 1))
        if result.contiguous:
            size = result.stage.shape[result.axes[n if result.contiguous == "n" else m]]
            schedule_of(result.stage).assume(size % widths[-1] == 0)
    return widths[0]
