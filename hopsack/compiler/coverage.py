"""Shows that a program's facts hold at every size in a range, without visiting each size.

A *cell* gives each `Dim` an arithmetic progression. Put in for the sizes, those turn a fact into a
condition that the index simplifier can often decide for the whole cell. A cell in which it cannot
is split: into odd and even steps for a fact about a remainder, and else into halves. A cell of one
point is always decided, so a wrong answer is impossible and only the time varies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from hopsack.ir.arrays.binding import is_moot
from hopsack.ir.index import ONE, ZERO, Condition, Index, index, symbol, undecided
from hopsack.ir.launch import Array, ProgramSpec, address_symbol, stride_symbol
from hopsack.ir.specs import Spec, dims_of
from hopsack.ir.target import VECTOR_BYTES

Cell: TypeAlias = Mapping[str, range]
Point: TypeAlias = Mapping[str, int]

_WIDEST_STEP = 256
"""A fact about a remainder by more than this, or by an odd number, is settled by halving."""


def at_point(value: Any, point: Point) -> Any:
    """An argument with each of its `Dim`s at one size."""
    if not dims_of(value):
        return value
    return Spec(sizes_of(value, point), value.dtype, value.strides, value.offset)


def sizes_of(spec: Spec, dims: Mapping[str, Any]) -> list[Any]:
    ranged = dims_of(spec)
    return [dims[ranged[axis].name] if axis in ranged else size for axis, size in enumerate(spec.shape)]


def open_conditions(program: ProgramSpec, inputs: Sequence[Any], cell: Cell) -> tuple[Condition, ...]:
    """What is not yet shown for `program` to run throughout `cell`: `binding.bind` on indices."""
    dims = {name: symbol(name, 0, len(sizes) - 1) * sizes.step + sizes.start for name, sizes in cell.items()}
    values: dict[str, Index] = {}
    idle: set[str] = set()
    conditions: list[Condition] = []
    for array, spec in (
        *zip(program.inputs, inputs, strict=True),
        *((array, None) for array in program.outputs),
    ):
        if not isinstance(array, Array):
            continue
        if spec is None:
            shape = [size.substitute(values) for size in array.shape]
        else:
            shape = [index(size) for size in sizes_of(spec, dims)]
            for expected, found in zip(array.shape, shape, strict=True):
                if expected.terms:
                    values.setdefault(expected.name, found)
                conditions.append(expected.substitute(values) == found)
        # Sizes of 0 and 1 change how strides are bound, so they must get cells of their own.
        conditions += [size >= 2 for size in shape if size.terms]
        empty = any(size is ZERO for size in shape)
        dense = ONE
        for axis in reversed(range(len(shape))):
            name = stride_symbol(array.name, axis).name
            if empty or shape[axis] is ONE:
                idle.add(name)
            values[name] = (
                ZERO if name in idle else index(spec.strides[axis]) if spec and spec.strides else dense
            )
            dense *= shape[axis]
        offset = spec.offset * spec.dtype.itemsize % VECTOR_BYTES if spec and not empty else 0
        values[address_symbol(array.name).name] = index(offset)
    facts = (fact.condition for fact in program.facts)
    return undecided([*conditions, *(c.substitute(values) for c in facts if not is_moot(c, frozenset(idle)))])


def split(cell: Cell, condition: Condition) -> list[Cell]:
    """Two cells, in each of which `condition` is nearer to being decided."""
    names = sorted(condition.symbols)
    name = min(names, key=lambda name: cell[name].step)
    has_remainder = any(atom.op == "mod" for atoms, _ in condition.index.terms for atom in atoms)
    if has_remainder and cell[name].step < _WIDEST_STEP:
        return [{**cell, name: cell[name][0::2]}, {**cell, name: cell[name][1::2]}]
    name = max(names, key=lambda name: len(cell[name]))
    middle = len(cell[name]) // 2
    return [{**cell, name: cell[name][:middle]}, {**cell, name: cell[name][middle:]}]
