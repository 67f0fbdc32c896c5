"""Gives each shared tile its address.

    a_s: 16 KiB, b_s: 32 KiB, d_s: 8 KiB     =>     a_s at 0, b_s at 16384, d_s at 49152

Tiles lie side by side if they fit. If not, those that are never in use at the same time share
memory, and `insert_sync` pays for that with a barrier.
"""

from __future__ import annotations

from dataclasses import replace

from hopsack.codegen.queries import handed_over, shared_elements, stored_by_tma, ways_of
from hopsack.ir.errors import ScheduleError
from hopsack.ir.target import MBARRIER_BYTES, Target
from hopsack.ir.tile import statements as t


def plan_shared(kernel: t.TileKernel, target: Target) -> t.TileKernel:
    tiles = sorted(kernel.shared, key=lambda tile: -kernel.shared[tile].alignment)
    sizes = {tile: shared_elements(kernel, tile) * tile.dtype.itemsize for tile in tiles}
    room = target.shared_bytes - _barrier_bytes(sum(ring.stages for ring in kernel.rings) * ways_of(kernel))
    forever = dict.fromkeys(tiles, range(1))
    for lifetimes in (forever, _lifetimes(kernel)):
        addresses: dict[t.Buffer, int] = {}
        for tile in tiles:
            start, alignment = 0, kernel.shared[tile].alignment
            for other in sorted(addresses, key=lambda other: addresses[other]):
                mine, theirs = lifetimes[tile], lifetimes[other]
                together = mine.start < theirs.stop and theirs.start < mine.stop
                if (
                    together
                    and start < addresses[other] + sizes[other]
                    and addresses[other] < start + sizes[tile]
                ):
                    start = -(-(addresses[other] + sizes[other]) // alignment) * alignment
            addresses[tile] = start
        needed = max((addresses[tile] + sizes[tile] for tile in tiles), default=0)
        if needed <= room or not tiles:
            return replace(kernel, addresses=addresses)
    parts = [
        f"{_describe(kernel, tile)} take {sizes[tile]:,}" for tile in sorted(tiles, key=lambda x: -sizes[x])
    ]
    ring = kernel.ring_of(max(tiles, key=lambda tile: sizes[tile]))
    raise ScheduleError(
        f"{kernel.name} needs {needed + target.shared_bytes - room:,} bytes of shared memory; a block has "
        f"{target.shared_bytes:,}.\n  {'; '.join(parts)}.\n  Use fewer stages or a smaller tile.",
        ring.location if ring else kernel.location,
    )


def _barrier_bytes(slots: int) -> int:
    """A full and an empty mbarrier for each slot, and a few for taking turns and syncing the cluster."""
    return (2 * slots + 8) * MBARRIER_BYTES


def _describe(kernel: t.TileKernel, tile: t.Buffer) -> str:
    assert isinstance(tile, t.SharedTile)
    count = shared_elements(kernel, tile) // kernel.shared[tile].size
    return f"{count} x {tile.name}: {tile.dtype}{list(tile.shape)}"


def _lifetimes(kernel: t.TileKernel) -> dict[t.Buffer, range]:
    """For each tile, the statements during which it is in use, numbered as `walk` meets them."""
    statements = list(t.walk(kernel.body))
    loops = [
        (s, range(at, at + len(list(t.walk([s])))))
        for at, s in enumerate(statements)
        if isinstance(s, t.Loop)
    ]
    stored, by_producers = stored_by_tma(kernel.body), handed_over(kernel)
    lifetimes: dict[t.Buffer, range] = {}
    for tile in kernel.shared:
        assert isinstance(tile, t.SharedTile)
        ring, kept_for = kernel.ring_of(tile), tile.kept_for
        uses = [
            at
            for at, s in enumerate(statements)
            if isinstance(s, t.Compute) and tile in (*t.buffers_read([s]), *t.buffers_written([s]))
        ]
        start, stop = uses[0], uses[-1] + 1
        for loop, span in loops:
            inside = [at in span for at in uses]
            if any(inside) and (ring or not all(inside) or loop.symbol is kept_for):
                start, stop = min(start, span.start), max(stop, span.stop)
        # What other warps, other blocks or TMA do to a tile does not keep to this program's order.
        unordered = (tile in by_producers and not (ring and ring.specialized)) or ways_of(kernel) > 1
        whole = unordered or (kept_for is not None and not kept_for.terms)
        early, late = ring is not None and tile not in stored, tile in stored or tile.spread_over
        lifetimes[tile] = range(0 if whole or early else start, len(statements) if whole or late else stop)
    return lifetimes
