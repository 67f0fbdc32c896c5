"""Gives a shadow to each global array on which a launch could race. Arrays that overlap share one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from hopsack.ir.target import VECTOR_BYTES
from hopsack.runtime.checks import share_memory
from hopsack.runtime.simulator.clocks import Timeline
from hopsack.runtime.simulator.memory import GlobalArray
from hopsack.runtime.simulator.shadow import Shadow
from hopsack.runtime.simulator.world_clocks import WorldTimeline
from hopsack.runtime.simulator.world_shadow import WorldShadow


def watch_for_races(
    arrays: Iterable[GlobalArray],
    written: Collection[GlobalArray],
    smallest: Mapping[GlobalArray, int],
    timeline: Timeline,
) -> None:
    """`smallest` has the bytes of the launch's smallest access to each array."""
    distinct = list(dict.fromkeys(arrays))
    for array in distinct:
        array.watch(None)
    groups: list[set[GlobalArray]] = []
    for array in written:
        group = {array, *(other for other in distinct if share_memory(array.elements, other.elements))}
        apart = [other for other in groups if group.isdisjoint(other)]
        groups = [*apart, group.union(*(other for other in groups if other not in apart))]
    for group in groups:
        cell_bytes = min(smallest.get(array, VECTOR_BYTES) for array in group)
        _share_shadow([array for array in distinct if array in group], cell_bytes, timeline)


def _share_shadow(arrays: Sequence[GlobalArray], cell_bytes: int, timeline: Timeline) -> None:
    base = min(array.addresses.start for array in arrays) // VECTOR_BYTES * VECTOR_BYTES
    cells = (max(array.addresses.stop for array in arrays) - base) // cell_bytes + 1

    def name(cell: int) -> str:
        address = base + cell * cell_bytes
        holders = [array for array in arrays if address in array.addresses] or arrays[:1]
        return ", which is also ".join(array.name_at(address) for array in holders)

    if isinstance(timeline, WorldTimeline):
        shadow: Shadow = WorldShadow(timeline, cells, name)
    else:
        shadow = Shadow(timeline, cells, name, shared=False)
    for array in arrays:
        array.watch(shadow, base, cell_bytes)
