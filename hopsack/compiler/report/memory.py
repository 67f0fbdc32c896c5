"""The map of a block's shared memory: each buffer's slots, against the most that a block can have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from xml.etree.ElementTree import Element

from hopsack.compiler.report.markup import Content, counted, el, hue, note, table
from hopsack.compiler.report.subject import Shown
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Shared
from hopsack.ir.target import MBARRIER_BYTES
from hopsack.ir.tile import statements as t

_MOST_ROWS = 40
_NARROWEST = 0.3
"""The least width of a mark, in percent of its bar, so that a few bytes still show."""


def memory_picture(shown: Shown, limit: int) -> Content:
    buffers = sorted(shown.kernel.buffers, key=lambda buffer: buffer.start)
    if not buffers:
        return note("This kernel uses no shared memory.")
    tiles = {tile.name: tile for tile in shown.tiled.shared if isinstance(tile, t.SharedTile)}
    barriers = mbarrier_buffers(shown.kernel)
    rows: list[list[Content]] = []
    everything: list[Element] = []
    for at, buffer in enumerate(buffer for buffer in buffers if buffer not in barriers):
        if tile := tiles.get(buffer.name):
            slots, what = _describe(shown.tiled, tile, buffer)
        else:
            slots, what = [""], f"{buffer.dtype}[{buffer.size // buffer.dtype.itemsize}], for a reduction"
        if others := [other.name for other in buffers if other is not buffer and buffer.overlaps(other)]:
            what += f"; shares memory with {', '.join(others[:4])}{', …' * (len(others) > 4)}"
        everything += _marks(buffer, [""], hue(at), limit)
        bar = _bar(_marks(buffer, slots, hue(at), limit))
        rows.append([_name(buffer.name, what), bar, f"{buffer.start:,}", f"{buffer.size:,}"])
    hidden, rows = max(len(rows) - _MOST_ROWS, 0), rows[:_MOST_ROWS]
    if barriers:
        marks = [mark for buffer in barriers for mark in _marks(buffer, [""], "plain", limit)]
        what = ", ".join(f"{buffer.name}[{buffer.size // MBARRIER_BYTES}]" for buffer in barriers)
        size = sum(buffer.size for buffer in barriers)
        rows.append([_name("mbarriers", what), _bar(marks), f"{barriers[0].start:,}", f"{size:,}"])
        everything += marks
    used = shown.planned.shared_bytes
    share = f"{used / limit:.1%} of the {limit:,} bytes that a block can have"
    rows.append([_name("All", share), _bar(everything), "", el("b", f"{used:,}")])
    head = ["Buffer", "Its slots, between address 0 and the limit", "Start", "Bytes"]
    return (
        el("div.map", table(head, rows, numbers=(2, 3))),
        note(f"The last row alone has the other {counted(hidden, 'buffer')}.") if hidden else None,
    )


def mbarrier_buffers(kernel: st.Kernel) -> list[Shared]:
    inits = (s for s in st.walk(kernel.body) if isinstance(s, st.MbarrierInit))
    return sorted({s.barrier.buffer for s in inits}, key=lambda buffer: buffer.start)


def copies_in_slot(tile: t.SharedTile) -> int:
    return prod(digit.extent for digit in tile.private_to)


def _describe(kernel: t.TileKernel, tile: t.SharedTile, buffer: Shared) -> tuple[list[str], str]:
    """The labels of a tile's slots, and what is in them."""
    layout, ring = kernel.shared[tile], kernel.ring_of(tile)
    slots = ring.stages if ring else 1
    copies = buffer.size // (layout.size * layout.itemsize * slots)
    parts = [f"{f'{copies} of ' * (copies > 1)}{tile.dtype}{list(tile.shape)}"]
    parts += [f"{layout.swizzle} B swizzle"] * bool(layout.swizzle)
    parts += [f"rows padded by {layout.padding}"] * bool(layout.padding)
    parts += [f"{counted(slots, 'slot')} in {ring.name}"] if ring else []
    # Warpgroups that take turns have a whole ring each, one after the other.
    labels = [str(slot) for slot in range(slots)] * (copies // copies_in_slot(tile))
    return labels if slots > 1 else [""], ", ".join(parts)


def _name(name: str, what: str) -> Content:
    return el("b", name), el("small", what)


def _bar(marks: Iterable[Element]) -> Element:
    return el("svg.bar", el("rect.track", width="100%", height="100%"), marks)


def _marks(buffer: Shared, slots: Sequence[str], colour: str, limit: int) -> list[Element]:
    share = 100 * buffer.size / len(slots) / limit
    marks = []
    for at, label in enumerate(slots):
        width = max(share, _NARROWEST)
        x = min(100 * buffer.start / limit + at * share, 100 - width)
        kind = f"rect.solid.{colour}" + ".parted" * (share > 1)
        marks.append(el(kind, el("title", buffer.name), x=f"{x:.3f}%", width=f"{width:.3f}%", height="100%"))
        if label and share > 2.5:
            marks.append(el("text.on", label, x=f"{x + share / 2:.3f}%", y=15))
    return marks
