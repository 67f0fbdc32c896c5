"""Builds HTML and SVG as a tree. A string is only ever text, so there is no escaping to forget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

Content: TypeAlias = "Element | str | Iterable[Content] | None"


def el(tag: str, /, *content: Content, **attributes: object) -> Element:
    """`tag` may carry classes, as in "p.note". In an attribute's name, an underscore stands for a dash."""
    name, *classes = tag.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        if value is not None:
            element.set(key.replace("_", "-"), f"{value:.5g}" if isinstance(value, float) else str(value))
    _append(element, content)
    return element


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + content
    elif isinstance(content, str):
        element.text = (element.text or "") + content
    elif content is not None:
        for part in content:
            _append(element, part)


def to_html(element: Element) -> str:
    # A file's name may hold surrogates, which UTF-8 cannot.
    return tostring(element, encoding="unicode", method="html").encode(errors="backslashreplace").decode()


def svg(width: float, height: float, label: str, *content: Content) -> Element:
    """A picture that may shrink a little with the page, and then scrolls."""
    style = f"max-width:{width:.0f}px;min-width:{width * 0.75:.0f}px"
    box = f"0 0 {width:.0f} {height:.0f}"
    return el("div.scroll", el("svg", content, viewBox=box, role="img", aria_label=label, style=style))


def table(head: Sequence[str], rows: Iterable[Sequence[Content]], *, numbers: Sequence[int] = ()) -> Element:
    """`numbers` are the columns to align to the right."""

    def row(tag: str, cells: Sequence[Content]) -> Element:
        return el("tr", (el(tag + ".number" * (at in numbers), cell) for at, cell in enumerate(cells)))

    return el("div.scroll", el("table", row("th", head), (row("td", cells) for cells in rows)))


def note(*content: Content) -> Element:
    return el("p.note", content)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Each entry is a colour's class and what it means."""
    return el("p.legend", (el("span", el(f"i.swatch.{colour}"), text) for colour, text in entries))


def hue(number: int) -> str:
    """The class of one of the colours that tell kernels, or buffers, apart."""
    return f"hue{number % 8}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
