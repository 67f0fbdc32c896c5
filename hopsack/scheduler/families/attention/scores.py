"""What both families do about a step's scores: the masks that bound the keys, and the arrays that are read.

for step of keys, unless the mask rules it out:
  load a tile of each extra array;  products;  the maps that make scores or weights of them
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import Condition, symbols_in
from hopsack.ir.loaded import arrays_in
from hopsack.scheduler.families.attention.frame import Plane, Walk, slope_of
from hopsack.scheduler.families.attention.indirect import bounding_conditions
from hopsack.scheduler.families.attention.operands import Extra, extras_of, load_extras
from hopsack.scheduler.families.attention.tiling import Tiling
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.stage import Stage


@dataclass(frozen=True, eq=False)
class Survey:
    """What the maps between the products and the sums read, and what their masks rule out."""

    extras: Sequence[Extra]
    conditions: Sequence[Condition]
    """The masks that bound the loop over the keys."""
    slope: int
    """Whether those leave later rows more keys or fewer. See `slope_of`."""

    def choices_of_extras(self) -> Iterator[Sequence[Extra]]:
        """All extras, and then fewer and fewer in shared memory. Threads load the others directly."""
        tiles = sorted((x for x in self.extras if x.key is not None), key=lambda x: x.bytes_per_score)
        for count in reversed(range(len(tiles) + 1)):
            yield [extra for extra in self.extras if extra not in tiles[count:]]


def survey(
    sums: Sequence[Stage], maps: Sequence[Stage], plane: Plane, row: int, folded: Collection[int] = ()
) -> Survey:
    """Looks at the `maps` that `sums` read. The maps are tiled along `plane`, and the sums along `row`.

    If the sums fold more than the keys, `folded` has those axes of the maps.
    """
    first, *others = (bounding_conditions(acc, maps, position(row)) for acc in sums)
    conditions = [condition for condition in first if all(condition in own for own in others)]
    bounds = arrays_in(symbols_in(conditions))
    extras = [extra for extra in extras_of(maps, plane, folded) if extra.stage.name not in bounds]
    return Survey(extras, conditions, slope_of(conditions, position(row)))


def schedule_scores(
    maps: Sequence[Stage],
    extras: Sequence[Extra],
    tiling: Tiling,
    walk: Walk,
    place: tuple[Stage, Axis],
    *,
    is_masked: bool,
) -> list[Stage]:
    """Computes `maps` at `place`, the loop over the keys. Returns the extras' shared tiles, unplaced."""
    acc, step = place
    tiles, fragments = load_extras(extras, maps, walk.root, walk.warpgroup, tiling.keys)
    for stage in (*fragments, *maps):
        stage.compute_at(acc, step)
    if is_masked:
        acc.skip(step)
    if tiling.staggers:
        walk.root.stagger(walk.warpgroup, step)
    return tiles
