"""Text in the report: the schedule beside its loop nest, and each level of a kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from xml.etree.ElementTree import Element

from hopsack.compiler.levels import Level, source_levels
from hopsack.compiler.report.markup import Content, clipped, counted, el, note
from hopsack.compiler.report.subject import Subject

_MOST_CHARACTERS = 200_000
_LONGEST_LINE = 2000
_TITLES = {
    "distribute": "Kernel IR, after distribute",
    "join_parts": "Kernel IR, with the parts of the launch joined",
    "instrument": "Kernel IR, with debug's checks",
    "llvm": "LLVM IR",
    "ptx": "PTX",
    "ptxas": "What ptxas reports",
}


def schedule_and_nest(subject: Subject) -> Content:
    fusion, schedule = source_levels(subject.schedule)
    nest = subject.compiled.lowered().loop_nest
    return (
        el(
            "div.beside",
            el("div", el("h3", "The schedule, as Python"), listing(schedule.text)),
            el("div", el("h3", "Its loop nest"), listing(nest) if nest else note("There are no kernels.")),
        ),
        el("details", el("summary", "The fusion, as Python"), listing(fusion.text)),
    )


def levels(found: Sequence[Level]) -> Iterator[Element]:
    """Where a level has the form of the one before, its new lines are marked."""
    before: list[str] = []
    for level in found:
        lines = level.text.splitlines()
        title = _TITLES.get(level.name, f"Tile IR, after {level.name}")
        if level.is_absent:
            yield el("p.level", title, el("small", f"absent. {level.text}"))
        elif lines == before:
            yield el("p.level", title, el("small", "unchanged"))
        else:
            is_revision = before and (level.name not in _TITLES or level.name == "instrument")
            new = {x.strip() for x in lines} - {x.strip() for x in before} if is_revision else set()
            marked = sum(line.strip() in new for line in lines)
            size = counted(len(lines), "line") + f", {marked:,} new" * bool(marked)
            yield el("details", el("summary", title, el("small", size)), listing(level.text, new))
        before = lines


def listing(text: str, marked: Collection[str] = ()) -> Content:
    lines, room = text.rstrip().splitlines(), _MOST_CHARACTERS
    runs: list[tuple[bool, list[str]]] = []
    for at, line in enumerate(lines):
        if room < 0:
            rest = note(
                f"{counted(len(lines) - at, 'more line')} would follow. HOPSACK_DUMP writes them all."
            )
            return _block(runs), rest
        is_marked, kept = line.strip() in marked, clipped(line, _LONGEST_LINE)
        if not runs or runs[-1][0] != is_marked:
            runs.append((is_marked, []))
        runs[-1][1].append(kept + "\n")
        room -= len(kept) + 1
    return _block(runs)


def _block(runs: Sequence[tuple[bool, list[str]]]) -> Element:
    parts = (el("mark", "".join(lines)) if is_marked else "".join(lines) for is_marked, lines in runs)
    return el("pre", el("code", parts))
