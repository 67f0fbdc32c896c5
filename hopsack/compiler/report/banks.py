"""Which banks the rows of a shared tile fall in, with and without its swizzle or its padding."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from xml.etree.ElementTree import Element

from hopsack.compiler.report.markup import Content, el, note, svg
from hopsack.compiler.report.subject import Shown
from hopsack.ir.index import index
from hopsack.ir.kernel import statements as st
from hopsack.ir.target import BANK_BYTES, BANKS, VECTOR_BYTES
from hopsack.ir.tile.layouts import SharedLayout
from hopsack.scheduler.analysis.swizzle import bank_conflicts, swizzle_for

_LINE = BANKS * BANK_BYTES
_MOST_LAYOUTS = 3
_WIDTH, _LEFT, _TOP = 352, 46, 18


def banks_picture(shown: Shown) -> Content:
    by_matrix = {
        s.buffer.name for s in st.walk(shown.kernel.body) if isinstance(s, st.Ldmatrix | st.Stmatrix)
    }
    alike: dict[tuple[int, ...], list[tuple[str, SharedLayout]]] = defaultdict(list)
    for tile, layout in shown.tiled.shared.items():
        if layout.rows > 1 and (layout.swizzle or layout.padding or tile.name in by_matrix):
            key = layout.swizzle, layout.strip * layout.itemsize, layout.padding * layout.itemsize
            alike[key].append((tile.name, layout))
    if not alike:
        return None
    groups = sorted(alike.values(), key=lambda group: -group[0][1].swizzle)
    rest = [name for group in groups[_MOST_LAYOUTS:] for name, _ in group]
    return (
        [_compare([name for name, _ in group], group[0][1]) for group in groups[:_MOST_LAYOUTS]],
        note(f"Not drawn: {', '.join(rest)}.") if rest else None,
    )


def positions(layout: SharedLayout, unit: int) -> list[list[int]]:
    """For each row of one access, where in the banks its first pieces of `unit` bytes lie, in such pieces."""
    *outer, inner = layout.order
    pieces = min(max(layout.strip * layout.itemsize // unit, 1), _LINE // unit)
    rows = []
    for row in range(min(_LINE // unit, layout.rows)):
        at, rest = [0] * len(layout.shape), row
        for axis in reversed(outer):
            rest, at[axis] = divmod(rest, layout.shape[axis])
        found = []
        for piece in range(pieces):
            at[inner] = piece * unit // layout.itemsize
            found.append(layout.offset(list(map(index, at))).constant * layout.itemsize % _LINE // unit)
        rows.append(found)
    return rows


def _compare(names: list[str], layout: SharedLayout) -> Content:
    row_bytes = layout.strip * layout.itemsize
    is_vector = row_bytes % VECTOR_BYTES == layout.pitch * layout.itemsize % VECTOR_BYTES == 0
    unit = VECTOR_BYTES if is_vector else max(BANK_BYTES, layout.itemsize)
    if layout.swizzle:
        panels = {
            "Without a swizzle": replace(layout, swizzle=0),
            f"As laid out, with a {layout.swizzle} B swizzle": layout,
        }
    elif layout.padding:
        panels = {
            "Without padding": replace(layout, padding=0),
            f"As laid out, with rows padded by {layout.padding}": layout,
        }
    else:
        panels = {"As laid out, without a swizzle": layout}
        if is_vector and (cure := swizzle_for(bank_conflicts([layout.strip], layout.itemsize))):
            cured = replace(layout, swizzle=cure, strip=cure // layout.itemsize)
            panels[f"If it had a {cure} B swizzle"] = cured
    about = el(
        "p",
        el("b", ", ".join(names)),
        el("br"),
        f"Each cell is {unit} bytes of a row, drawn under the banks that hold it. An access down the tile "
        f"reads piece 0 of {min(_LINE // unit, layout.rows)} rows at once. Pieces that share banks must take "
        "turns.",
    )
    return el("div.banks", (_panel(title, drawn, unit) for title, drawn in panels.items()), about)


def _panel(title: str, layout: SharedLayout, unit: int) -> Element:
    rows, banks = positions(layout, unit), unit // BANK_BYTES
    ways = max(Counter(row[0] for row in rows).values())
    width, height = _WIDTH * unit / _LINE, max(5 * banks, 6)
    is_roomy, colour = unit == VECTOR_BYTES, "bad" if ways > 1 else "good"
    parts = [el("text.faint.end", "banks", x=_LEFT - 6, y=11)]
    for bank in range(0, BANKS, 4):
        x = _LEFT + (bank + 2) * _WIDTH / BANKS
        parts.append(el("text.faint.middle", f"{bank}-{bank + 3}", x=x, y=11))
    for at, row in enumerate(rows):
        y = _TOP + at * height
        if is_roomy or at % 4 == 0:
            parts.append(el("text.faint.end", f"row {at}", x=_LEFT - 6, y=y + height / 2 + 3))
        parts.append(el("rect.track", x=_LEFT, y=y, width=_WIDTH - 1, height=height - 1))
        for piece, position in enumerate(row if is_roomy else row[:1]):
            x, kind = _LEFT + position * width, "rect.tint.hue0" if piece else f"rect.solid.{colour}"
            parts.append(el(kind, x=x, y=y, width=width - 1, height=height - 1))
            if is_roomy:
                parts.append(
                    el("text.faint.middle" if piece else "text.on", str(piece), x=x + width / 2, y=y + 14)
                )
    verdict = el(f"b.{colour}", f"{ways}-way conflict" if ways > 1 else "no conflict")
    picture = svg(_LEFT + _WIDTH, _TOP + len(rows) * height, title, parts)
    return el("figure", el("figcaption", title, ": ", verdict), picture)
