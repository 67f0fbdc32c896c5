"""Computes a neighbour's reductions inside a product's kernel, into small tiles in shared memory.

for turn, warp:                                        a warp takes a row at a time
  for round, lane, step (unrolled), element (a vector):  tile[row] += ...
"""

from __future__ import annotations

from typing import NamedTuple

from hopsack.ir.target import WARP, WARPGROUP
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of

VECTOR = 8
"""The most terms in a row that a lane takes."""


class Sweep(NamedTuple):
    """How a warp deals out a row."""

    lanes: int
    width: int
    steps: int
    """How many vectors of `width` terms a lane loads before it waits."""


def warps_of(geometry: Geometry) -> int:
    """How many warps multiply, and so are free before and after that."""
    return geometry.warpgroups * WARPGROUP // WARP


def fold_by_warps(fold: Stage, sweep: Sweep, geometry: Geometry, parent: Stage, loop: Axis) -> None:
    """Folds, in `loop` of `parent`, the rows that an iteration of that reads."""
    s = schedule_of(fold)
    tile = s.cache_write(fold, "shared", readers=s.readers_of(fold))
    turn_and_warp = tile.split(tile.fuse(*tile.axes), warps_of(geometry)) if tile.axes else ()
    vectors, element = tile.split(tile.fuse(*tile.reduce_axes), sweep.width)
    rest, lane = tile.split(vectors, sweep.lanes)
    rounds, step = tile.split(rest, sweep.steps)
    tile.reorder(*turn_and_warp, rounds, lane, step, element)
    for warp in turn_and_warp[1:]:
        tile.bind(warp, "warp")
    tile.bind(lane, "lane").unroll(step).vectorize(element).compute_at(parent, loop)
