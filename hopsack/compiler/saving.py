"""Compiles every variant that a range of sizes needs, and writes them to one file.

Schedules may change at any size. So variants are compiled at a spread of sizes, for speed, and then
wherever `coverage` cannot show that some variant's facts hold, for soundness.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from hopsack.compiler.cache import archive
from hopsack.compiler.compiled import Compiled
from hopsack.compiler.coverage import Cell, Point, at_point, open_conditions, sizes_of, split
from hopsack.compiler.definition import Definition
from hopsack.ir.errors import DefinitionError, Error, LaunchError
from hopsack.ir.launch import Dim, Spec, dims_of
from hopsack.runtime.call import Signature

MAX_PROGRAMS = 128
MAX_CELLS = 50_000
MAX_TRACES = 2**16
_SPREAD = 32
"""About how many sizes of a range are scheduled, so that each size has fast kernels near it."""

Define = Callable[[Signature], tuple[Definition, Sequence[Any]]]


def save(
    path: str | os.PathLike[str],
    name: str,
    signature: Signature,
    define: Define,
    specialise: Callable[[Signature], Compiled],
    *,
    traced: bool,
) -> None:
    """`define` gives a signature's graph, which depends on its sizes only if it is `traced`."""
    path = archive.as_path(path)
    whole = {dim.name: range(dim.min, dim.max + 1) for dim in _dims(signature)}
    definition, inputs = define(signature)
    programs: dict[str, Compiled] = {}
    variants = []

    def add(region: Cell, point: Point) -> Compiled:
        kernels = specialise(_at(signature, point))
        programs.setdefault(kernels.key, kernels)
        if len(programs) > MAX_PROGRAMS:
            raise _too_wide(whole, f"need more than {MAX_PROGRAMS} variants of the program")
        variants.append(
            {"program": list(programs).index(kernels.key), "sizes": _bounds(region), "example": point}
        )
        return kernels

    for region in _same_graph(whole, lambda point: define(_at(signature, point))[0]) if traced else [whole]:
        found = {kernels.key: kernels for kernels in (add(region, point) for point in _spread(region))}
        cells, visited = [region], 0
        while cells:
            cell, visited = cells.pop(), visited + 1
            if visited > MAX_CELLS:
                raise _too_wide(whole, "meet facts that would take too long to check at every size")
            corner = {dim: sizes[-1:] for dim, sizes in cell.items()}
            fit = [kernels for kernels in found.values() if not open_conditions(kernels.spec, inputs, corner)]
            if not fit:
                fit = [add(region, {dim: sizes[0] for dim, sizes in corner.items()})]
                found[fit[0].key] = fit[0]
            if unknown := min((open_conditions(kernels.spec, inputs, cell) for kernels in fit), key=len):
                cells += split(cell, unknown[0])

    shapes = [sizes_of(x, {dim: dim for dim in whole}) if isinstance(x, Spec) else None for x in inputs]
    about = {"name": name, "single": definition.single, "shapes": shapes, "sizes": _bounds(whole)}
    assembled = [kernels.assembled() for kernels in programs.values()]
    try:
        archive.write(path, {**about, "variants": variants}, assembled)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error


def _dims(signature: Signature) -> list[Dim]:
    dims: dict[str, Dim] = {}
    for value in (*signature.args, *signature.kwargs.values()):
        for dim in dims_of(value).values():
            if dims.setdefault(dim.name, dim) != dim:
                raise DefinitionError(
                    f"Got both {dims[dim.name]} and {dim}; expected one range for each name."
                )
    return list(dims.values())


def _at(signature: Signature, point: Point) -> Signature:
    kwargs = {name: at_point(value, point) for name, value in signature.kwargs.items()}
    return replace(signature, args=tuple(at_point(value, point) for value in signature.args), kwargs=kwargs)


def _bounds(cell: Cell) -> dict[str, tuple[int, int]]:
    return {name: (sizes[0], sizes[-1]) for name, sizes in cell.items()}


def _points(sizes: dict[str, Sequence[int]] | Cell) -> Iterator[Point]:
    return (dict(zip(sizes, point, strict=True)) for point in itertools.product(*sizes.values()))


def _spread(region: Cell) -> Iterator[Point]:
    """The largest sizes, and evenly chosen powers of two below them."""
    most = max(int(_SPREAD ** (1 / max(len(region), 1))), 1)
    chosen: dict[str, Sequence[int]] = {}
    for name, sizes in region.items():
        powers = (2**bits for bits in reversed(range(sizes[-1].bit_length())))
        candidates = list(dict.fromkeys([sizes[-1], *(n for n in powers if n in sizes)]))
        chosen[name] = candidates[:: -(-len(candidates) // most)]
    return _points(chosen)


def _same_graph(whole: Cell, define: Callable[[Point], Definition]) -> list[Cell]:
    """`whole` cut into cells of one graph each. A function can branch on any size, so each is traced."""
    if prod(map(len, whole.values())) > MAX_TRACES:
        raise _too_wide(whole, f"are more than the {MAX_TRACES:,} at which a function can be traced")
    keys, distinct = dict[tuple[int, ...], str](), set[str]()
    for point in _points(whole):
        distinct.add(keys.setdefault(tuple(point.values()), define(point).key))
        if len(distinct) > MAX_PROGRAMS:
            raise _too_wide(whole, f"make the function trace to more than {MAX_PROGRAMS} different graphs")
    regions, cells = [], [whole]
    while cells:
        cell = cells.pop()
        first = keys[tuple(sizes[0] for sizes in cell.values())]
        other = next((point for point in itertools.product(*cell.values()) if keys[point] != first), None)
        if other is None:
            regions.append(cell)
        else:
            name, size = next(
                (name, size) for name, size in zip(cell, other, strict=True) if size != cell[name][0]
            )
            cells += [
                {**cell, name: range(size, cell[name].stop)},
                {**cell, name: range(cell[name].start, size)},
            ]
    return regions


def _too_wide(whole: Cell, problem: str) -> LaunchError:
    ranges = ", ".join(f"{name} from {low:,} to {high:,}" for name, (low, high) in _bounds(whole).items())
    return LaunchError(f"The sizes {ranges} {problem}. Save narrower ranges, or a Fusion with named sizes.")
