"""Compiles every variant that a range of sizes needs, and writes them to one file.

A file cannot hold a region. It lists kernels with a cell of sizes and an example, and a call takes, of
those whose facts hold, the first with the nearest example. So the range is cut into cells in which that
rule picks what a live program would.

That needs the variant at every size. Where there are too many, or the schedule is not automatic, the
program is scheduled at a spread of sizes, and then wherever `coverage` cannot show that some facts hold.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from hopsack.compiler import compile_log
from hopsack.compiler.cache import archive
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.coverage import Cell, Point, at_point, open_conditions, sizes_of, split
from hopsack.compiler.decision_tree import Variant
from hopsack.compiler.definition import Definition
from hopsack.compiler.ranges import MAX_TRACES, Ranges, TooWide, points
from hopsack.ir.arrays.binding import shape_of
from hopsack.ir.errors import Error, ScheduleError
from hopsack.ir.index import MAX_SIZE
from hopsack.ir.launch import Array
from hopsack.ir.specs import Spec
from hopsack.runtime.call import Signature
from hopsack.runtime.checks import bind_call, broken_fact

MAX_PROGRAMS = 128
"""The most variants with different kernels that one file holds."""
MAX_CELLS = 50_000
"""The most cells that are visited to prove that every size has a variant."""
_SPREAD = 32
"""About how many sizes of a range are scheduled, so that each size has fast kernels near it."""

Define: TypeAlias = Callable[[Signature], tuple[Definition, Sequence[Any]]]


class _Entry(NamedTuple):
    """One of the `variants` of a manifest."""

    kernels: Compiled
    cell: Cell
    example: Point


def save(
    path: str | os.PathLike[str],
    name: str,
    signature: Signature,
    define: Define,
    specialise: Callable[[Signature], Compiled],
    find: Callable[[Signature], Variant] | None,
    *,
    traced: bool,
) -> None:
    """Writes a program for the sizes that the `Dim`s of `signature` allow.

    `define` gives a signature's graph, which depends on its sizes only if it is `traced`.
    `specialise` gives its kernels, and `find` its variant if the program is scheduled automatically.
    """
    path, ranges = archive.as_path(path), Ranges(signature, traced=traced)
    definition, inputs = define(signature)

    def entries_for(ranges: Ranges) -> list[_Entry]:
        if find and ranges.count <= MAX_TRACES:
            with suppress(TooWide, ScheduleError):  # where pins are refused, kernels of other sizes may do
                return list(_as_live(ranges, inputs, find))
        return _sampled(ranges, inputs, define, specialise)

    entries, apart = entries_for(ranges), Ranges(replace(signature, keeps_apart=True), traced=traced)
    reserve = entries_for(apart) if _joining_refuses_calls(entries, inputs, apart, specialise) else []

    programs = {entry.kernels.key: entry.kernels for entry in (*entries, *reserve)}
    numbers = {key: number for number, key in enumerate(programs)}
    variants = [
        {"program": numbers[kernels.key], "sizes": _bounds(cell), "example": example, **marks}
        for listed, marks in ((entries, {}), (reserve, {"keeps_apart": True}))
        for kernels, cell, example in listed
    ]
    dims = {dim: dim for dim in ranges.whole}
    shapes = [sizes_of(x, dims) if isinstance(x, Spec) else None for x in inputs]
    about = {"name": name, "single": definition.single, "shapes": shapes, "sizes": _bounds(ranges.whole)}
    compile_log.assemble(name, programs.values())
    try:
        archive.write(path, {**about, "variants": variants}, [x.assembled() for x in programs.values()])
    except (OSError, ValueError) as error:
        raise Error(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error


def _joining_refuses_calls(
    entries: Sequence[_Entry],
    inputs: Sequence[Any],
    apart: Ranges,
    specialise: Callable[[Signature], Compiled],
) -> bool:
    """Whether some output could overwrite an input of its shape only if the kernels were kept `apart`."""
    for kernels, _, example in {entry.kernels.key: entry for entry in reversed(entries)}.values():
        spec = kernels.spec
        values = bind_call(spec, [at_point(x, example) for x in inputs], None)
        alike = {
            (source.name, target.name)
            for source in spec.inputs
            for target in spec.outputs
            if isinstance(source, Array)
            and (source.dtype, shape_of(source, values)) == (target.dtype, shape_of(target, values))
        }
        if (refused := alike - spec.in_place) and refused & specialise(apart.at(example)).spec.in_place:
            return True
    return False


def _as_live(ranges: Ranges, inputs: Sequence[Any], find: Callable[[Signature], Variant]) -> Iterator[_Entry]:
    """Entries by which a loaded program picks, at every size, the kernels that a live one does."""
    wanted: dict[tuple[int, ...], Compiled] = {}
    graphs: dict[tuple[int, ...], Hashable] = {}
    programs: dict[str, Compiled] = {}
    for point, variant in ranges.cover(find):
        wanted[*point.values()] = programs.setdefault(variant.kernels.key, variant.kernels)
        graphs[*point.values()] = variant.tree
        _check_count(ranges, len(programs))

    def fits(kernels: Compiled, point: Point) -> bool:
        values = bind_call(kernels.spec, [at_point(x, point) for x in inputs], None)
        return not broken_fact(kernels.spec, values)

    for region in _same_graph(ranges.whole, graphs):
        entries = list(_in_order(region, wanted, fits))
        yield from entries
        # Arrays with other strides than the specs' may fit only the kernels of other sizes.
        if any(entry.cell != region for entry in entries):
            last_resort = dict.fromkeys(region, MAX_SIZE)
            yield from (_Entry(x, region, last_resort) for x in dict.fromkeys(e.kernels for e in entries))


def _in_order(
    region: Cell, wanted: Mapping[tuple[int, ...], Compiled], fits: Callable[[Compiled, Point], bool]
) -> Iterator[_Entry]:
    """Cuts `region` into cells, each with kernels so ordered that the first to fit is the one wanted."""
    cells = [region]
    while cells:
        cell, order, earlier = cells.pop(), list[Compiled](), list[Point]()
        for point in points(cell):
            kernels = wanted[*point.values()]
            ahead = order[: order.index(kernels)] if kernels in order else order
            if not any(fits(other, point) for other in ahead):
                if kernels not in order:
                    order.append(kernels)
            elif kernels not in order and not any(fits(kernels, other) for other in reversed(earlier)):
                order.insert(0, kernels)
            else:
                cells += _cut(cell, point)
                break
            earlier.append(point)
        else:
            yield from (_Entry(kernels, cell, earlier[0]) for kernels in order)


def _sampled(
    ranges: Ranges, inputs: Sequence[Any], define: Define, specialise: Callable[[Signature], Compiled]
) -> list[_Entry]:
    """Entries of which, at every size, some one has the right graph and facts that hold."""
    entries: list[_Entry] = []

    def add(region: Cell, point: Point) -> Compiled:
        entries.append(_Entry(specialise(ranges.at(point)), region, point))
        _check_count(ranges, len({entry.kernels.key for entry in entries}))
        return entries[-1].kernels

    for region in _same_graph(ranges.whole, _graphs(ranges, define)) if ranges.traced else [ranges.whole]:
        found = {kernels.key: kernels for kernels in (add(region, point) for point in _spread(region))}
        cells, visited = [region], 0
        while cells:
            cell, visited = cells.pop(), visited + 1
            if visited > MAX_CELLS:
                raise ranges.too_wide("meet facts that would take too long to check at every size")
            corner = {dim: sizes[-1:] for dim, sizes in cell.items()}
            fit = [kernels for kernels in found.values() if not open_conditions(kernels.spec, inputs, corner)]
            if not fit:
                fit = [add(region, {dim: sizes[0] for dim, sizes in corner.items()})]
                found[fit[0].key] = fit[0]
            if unknown := min((open_conditions(kernels.spec, inputs, cell) for kernels in fit), key=len):
                cells += split(cell, unknown[0])
    return entries


def _check_count(ranges: Ranges, programs: int) -> None:
    if programs > MAX_PROGRAMS:
        raise ranges.too_wide(f"need more than {MAX_PROGRAMS} variants of the program")


def _bounds(cell: Cell) -> dict[str, tuple[int, int]]:
    return {name: (sizes[0], sizes[-1]) for name, sizes in cell.items()}


def _spread(region: Cell) -> Iterator[Point]:
    """The largest sizes, and evenly chosen powers of two below them."""
    most = max(int(_SPREAD ** (1 / max(len(region), 1))), 1)
    chosen: dict[str, Sequence[int]] = {}
    for name, sizes in region.items():
        powers = (2**bits for bits in reversed(range(sizes[-1].bit_length())))
        candidates = list(dict.fromkeys([sizes[-1], *(n for n in powers if n in sizes)]))
        chosen[name] = candidates[:: -(-len(candidates) // most)]
    return points(chosen)


def _graphs(ranges: Ranges, define: Define) -> dict[tuple[int, ...], Hashable]:
    """The key of the graph at each point. A function can branch on any size, so each is traced."""
    keys, distinct = dict[tuple[int, ...], Hashable](), set[Hashable]()
    for point in ranges.every_point():
        distinct.add(keys.setdefault((*point.values(),), define(ranges.at(point))[0].key))
        if len(distinct) > MAX_PROGRAMS:
            raise ranges.too_wide(f"make the function trace to more than {MAX_PROGRAMS} different graphs")
    return keys


def _same_graph(whole: Cell, keys: Mapping[tuple[int, ...], Hashable]) -> list[Cell]:
    """`whole` cut into cells of one graph each."""
    regions, cells = [], [whole]
    while cells:
        cell = cells.pop()
        first = keys[tuple(sizes[0] for sizes in cell.values())]
        if other := next((point for point in points(cell) if keys[*point.values()] != first), None):
            cells += _cut(cell, other)
        else:
            regions.append(cell)
    return regions


def _cut(cell: Cell, point: Point) -> list[Cell]:
    """Two cells, of which the first has `point` and the second has the first point of `cell`."""
    name = next(name for name, sizes in cell.items() if point[name] != sizes[0])
    sizes, size = cell[name], point[name]
    return [{**cell, name: range(size, sizes.stop)}, {**cell, name: range(sizes.start, size)}]
