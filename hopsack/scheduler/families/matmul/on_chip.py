"""Computes a neighbour's reductions inside a product's kernel, into small tiles in shared memory.

for turn, warp:                                        a warp takes a row at a time
  for round, lane, step (unrolled), element (a vector):  tile[row] += ...
"""

from __future__ import annotations

from hopsack.ir.target import WARP, WARPGROUP
from hopsack.scheduler.analysis.powers import ceil_div, power_below
from hopsack.scheduler.families.matmul.geometry import Geometry
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of

VECTOR = 8
"""The most terms in a row that a lane takes."""


def warps_of(geometry: Geometry) -> int:
    """How many warps multiply, and so are free before and after that."""
    return geometry.warpgroups * WARPGROUP // WARP


def fold_by_warps(fold: Stage, geometry: Geometry, parent: Stage, loop: Axis, *, steps: int) -> None:
    """Folds the rows that `loop` of `parent` reads. A lane loads up to so many vectors before it waits."""
    s = schedule_of(fold)
    tile = s.cache_write(fold, "shared", readers=s.readers_of(fold))
    turn_and_warp = tile.split(tile.fuse(*tile.axes), warps_of(geometry)) if tile.axes else ()
    terms = tile.fuse(*tile.reduce_axes)
    most = s.facts.knowledge.resolve(terms.extent).hi
    width = min(power_below(most // WARP), VECTOR)
    vectors, element = tile.split(terms, width)
    rest, lane = tile.split(vectors, WARP)
    rounds, step = tile.split(rest, min(steps, ceil_div(most, WARP * width)))
    tile.reorder(*turn_and_warp, rounds, lane, step, element).bind(lane, "lane").unroll(step).vectorize(
        element
    )
    for warp in turn_and_warp[1:]:
        tile.bind(warp, "warp")
    tile.compute_at(parent, loop)
