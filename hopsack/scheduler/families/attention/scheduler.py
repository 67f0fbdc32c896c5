"""Schedules a chain as one kernel, with public primitives only.

for tile of queries (block, and wave if persistent), warpgroup:
  for step of keys, unless the mask rules it out:
    qk = q @ k.T;  scores;  max, weights and sums;  acc += weights @ v, one step late
  store acc / sum
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hopsack.ir.instructions import stmatrix, tma_store, wgmma
from hopsack.ir.target import WGMMA_M
from hopsack.scheduler.analysis.subgraphs import ending_with
from hopsack.scheduler.families.attention.chain import Chain, Matrix
from hopsack.scheduler.families.attention.operands import Extra, load_extras, load_matrix
from hopsack.scheduler.families.attention.tiling import Tiling
from hopsack.scheduler.families.common.rings import form_ring
from hopsack.scheduler.families.family import Delegate
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of


@dataclass(frozen=True, eq=False)
class Kernel:
    """A chain once it runs online, with the stages that its kernel stores."""

    chain: Chain
    scores: Stage
    acc: Stage
    """The stage whose loops the reductions share. If the keys are split, its first axis is that of the parts."""
    root: Stage
    row: int
    column: int | None
    """The axes of `root` along the queries and along the values' head. The latter may span several heads."""
    others: Mapping[Stage, Sequence[int | None]]
    """Further results, each with the axis of `root` for each of its own."""
    is_split: bool = False


@dataclass(frozen=True, eq=False)
class Design:
    kernel: Kernel
    tiling: Tiling
    contiguous: Mapping[Matrix, int | None]
    """The axis along which TMA loads each operand. One that has None is copied first."""
    extras: Sequence[Extra]
    is_streamed: bool
    is_masked: bool
    is_uneven: bool
    is_read_once: bool


@dataclass(frozen=True)
class _Walk:
    """The loops of the root."""

    tile: Axis
    """The innermost loop around a block's whole tile of queries."""
    rank: Axis | None
    warpgroup: Axis
    inside: Sequence[Axis]


def schedule_chain(design: Design, delegate: Delegate) -> Stage:
    kernel, tiling, chain = design.kernel, design.tiling, design.kernel.chain
    root, acc, qk, s = kernel.root, kernel.acc, chain.qk, schedule_of(kernel.root)
    readers = zip(chain.matrices, (qk, qk, acc), strict=False)
    q, k, *v = (
        load_matrix(matrix, design.contiguous[matrix], reader, delegate) for matrix, reader in readers
    )
    staged = s.cache_write(root, "shared") if tiling.store == "tma" else None
    for other, axes in kernel.others.items():
        other.compute_with(root, axes=[None if at is None else root.axes[at] for at in axes])
    walk = _walk_tiles(design)

    # A warpgroup's pass over the keys.
    row, *column = (acc.axes[at + kernel.is_split] for at in (chain.row, chain.column) if at is not None)
    step, keys = acc.split(acc.fuse(*(x for x in acc.loops if x.is_reduction)), tiling.keys)
    _move_inside(acc.compute_at(root, walk.warpgroup), step, row, *column, keys)
    if column:
        acc.tensorize((row, *column, keys), wgmma())
    deep, depth = qk.split(qk.reduce_axes[0], tiling.depth)
    plane = [qk.axes[at] for at in chain.plane]
    _move_inside(qk.compute_at(acc, step), deep, *plane, depth).tensorize((*plane, depth), wgmma())
    extras, fragments = load_extras(design.extras, kernel.scores, root, walk.warpgroup)
    for stage in (*fragments, kernel.scores):
        stage.compute_at(acc, step)
    if design.is_masked:
        acc.skip(step)
    if column and tiling.lags:
        acc.lag(step)
    if tiling.staggers:
        root.stagger(walk.warpgroup, step)

    # Keys and values have rings of their own, since they are released at different times.
    if design.is_streamed:
        form_ring([x.compute_at(qk, deep) for x in (q, k)], slots=tiling.slots, in_flight=1, specialized=True)
        rings = [extras]
    else:
        form_ring([q.compute_at(root, walk.tile)], slots=tiling.query_slots, in_flight=0, specialized=True)
        rings = [[k], v, extras]
    for tiles in filter(None, rings):
        form_ring([x.compute_at(acc, step) for x in tiles], slots=tiling.slots, in_flight=0, specialized=True)
    for tile in (k, *v) if walk.rank else ():
        assert walk.rank
        tile.multicast(walk.rank)

    if staged:
        assert kernel.column is not None
        staged.set_layout(order=ending_with(staged, kernel.row, kernel.column))
        staged.compute_at(root, walk.warpgroup).tensorize(staged.axes, stmatrix())
        root.tensorize(walk.inside, tma_store())
    return root.launch_early()


def _move_inside(stage: Stage, *loops: Axis) -> Stage:
    """Makes `loops` the innermost of the stage, in this order."""
    return stage.reorder(*(loop for loop in stage.loops if loop not in loops), *loops)


def _walk_tiles(design: Design) -> _Walk:
    """Deals tiles of queries to blocks and warpgroups. If they differ in length, the longest come first."""
    kernel, tiling = design.kernel, design.tiling
    root, rank = kernel.root, None
    tiles, rows = root.split(root.axes[kernel.row], tiling.rows * tiling.cluster)
    if tiling.cluster > 1:
        rank, rows = root.split(rows, tiling.rows)
    warpgroup, rows = root.split(rows, WGMMA_M)
    inside = (
        [rows] if kernel.column is None else [rows, root.split(root.axes[kernel.column], tiling.columns)[1]]
    )
    around = [*([rank] if rank else []), warpgroup, *inside]
    *batch, tiles = [loop for loop in _move_inside(root, tiles, *around).loops if loop not in around]
    tiles = root.reverse(tiles) if design.is_uneven else tiles
    if batch:
        tiles = root.fuse(root.fuse(*batch), tiles)
        root.remap(tiles, group=tiling.band)
    blocks = tiles
    if tiling.persistent:
        tiles, blocks = root.split(tiles, schedule_of(root).target.resident_clusters)
        blocks = root.reverse(blocks, every_other=tiles) if design.is_uneven else blocks
        root.reorder(blocks, tiles)
    root.bind(blocks, "block").bind(warpgroup, "warpgroup")
    if rank:
        root.bind(rank, "cluster_rank")
    return _Walk(rank or tiles, rank, warpgroup, inside)
