"""Cuts a kernel's results into tiles, and deals those to clusters, blocks and warpgroups.

for cluster (block), wave (if persistent), rank (of the cluster):      tiles are visited in bands
  for warpgroup down, warpgroup across:
    for row, column: ...
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hopsack.scheduler.families.common.arrays import Result, Side
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage, schedule_of


@dataclass(frozen=True, eq=False)
class TileWalk:
    """The loops of a kernel's root down to one block's tile."""

    root: Stage
    loop: Axis
    """The innermost loop around a whole tile."""
    ranks: Mapping[Side, Axis]
    """The loops over a cluster's blocks, on the sides along which it has several."""
    inside: Mapping[Side, Axis]
    """The loops over the elements of a tile."""


def pair_results(results: Sequence[Result]) -> Stage:
    """Computes all results in the loops of the first, which it returns."""
    first, root = results[0], results[0].stage
    for result in results[1:]:
        axes = [root.axes[first.axes[result.axes.index(at)]] for at in range(len(first.axes))]
        result.stage.compute_with(root, axes=axes)
    return root


def walk_tiles(
    root: Stage,
    axes: Mapping[Side, Axis],
    *,
    tile: Mapping[Side, int],
    cluster: Mapping[Side, int],
    group: int,
    persistent: bool,
    pingpong: bool,
) -> TileWalk:
    """Tiles two `axes` of the root, in bands of `group` tiles along the first. Its other axes are a batch."""
    outer, ranks, inside = {}, {}, {}
    for side, axis in axes.items():
        outer[side], inside[side] = root.split(axis, tile[side] * cluster[side])
        if cluster[side] > 1:
            ranks[side], inside[side] = root.split(inside[side], parts=cluster[side])
    batch = [axis for axis in root.axes if axis in root.loops]
    root.reorder(*batch, *outer.values(), *ranks.values(), *inside.values())
    tiles = root.fuse(*outer.values())
    tiles = blocks = root.remap(tiles, group=group).fuse(*batch, tiles)
    if persistent:
        tiles, blocks = root.split(tiles, schedule_of(root).target.resident_clusters)
        root.reorder(blocks, tiles)
    root.bind(blocks, "block")
    for rank in ranks.values():
        root.bind(rank, "cluster_rank")
    if pingpong:
        root.alternate(tiles)
    return TileWalk(root, [tiles, *ranks.values()][-1], ranks, inside)


def deal_to_warpgroups(
    stage: Stage, tile: Mapping[Side, Axis], share: Mapping[Side, int]
) -> tuple[Axis, dict[Side, Axis]]:
    """Gives each warpgroup a `share` of the tile, which names the side of wgmma's rows first.

    Returns the innermost loop over warpgroups, and the loops over one share.
    """
    warpgroups, inside = {}, dict(tile)
    for side, extent in share.items():
        warpgroups[side], inside[side] = stage.split(tile[side], extent)
    down, across = warpgroups.values()
    stage.reorder(down, across, *(inside[side] for side in share))
    stage.bind(down, "warpgroup").bind(across, "warpgroup")
    return across, inside
