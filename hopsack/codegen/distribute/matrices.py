"""stmatrix and ldmatrix, which move 8x8 matrices of 16-bit elements between a warp and shared memory.

Each lane holds two elements of a matrix, and gives the address of one row for all:

    plain:       lane 4r + q holds row r, columns 2q and 2q + 1
    transposed:  lane 4c + q holds column c, rows 2q and 2q + 1
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hopsack.codegen.distribute.points import Points, at_points
from hopsack.ir.dtypes import int32
from hopsack.ir.index import Condition, Index
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Value, join
from hopsack.ir.points import every_point
from hopsack.ir.target import WARP
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import Read

_SIDE = 8


def store_matrices(points: Points, statement: t.Map, value: Value, guards: Sequence[Condition]) -> None:
    scope, (write,) = points.scope, statement.writes
    assert isinstance(write.buffer, t.SharedTile)
    rows = points.guards(guards)
    if len(set(rows)) > 1 or any(guard.symbols & scope.lane.symbols for guard in rows[0]):
        raise statement.refusal("whole warps must store whole matrices")
    with scope.when(rows[0]):
        for elements, offset, transposed in _matrices(points, statement, write.buffer, write.indices):
            part = at_points(value, elements)
            scope.builder.add(st.Stmatrix(scope.shared[write.buffer], offset, part, transposed))


def load_matrices(points: Points, statement: t.Map, read: Read) -> Value:
    scope, parts = points.scope, []
    assert isinstance(read.source, t.SharedTile)
    if any(points.guards(read.guards)):
        raise statement.refusal("whole warps must load whole matrices")
    for elements, offset, transposed in _matrices(points, statement, read.source, read.indices):
        parts.append(scope.builder.register("matrices", read.dtype, len(elements)))
        scope.builder.add(st.Ldmatrix(parts[-1], scope.shared[read.source], offset, transposed))
    return join(*parts)


def _matrices(
    points: Points, statement: t.Map, tile: t.SharedTile, indices: Sequence[Index]
) -> Iterator[tuple[range, Value, bool]]:
    """For each instruction, of up to four matrices: its elements, each lane's row, and if it transposes."""
    scope = points.scope
    offset = points.generic(scope.shared_offset(tile, indices))

    def at(element: Index | int, lane: Index) -> Index:
        values = {scope.lane.name: lane}
        for digit in reversed(points.local):
            values[digit.name], element = lane * 0 + element % digit.extent, element // digit.extent
        return offset.substitute(values)

    transposed = None if points.count % 2 or tile.spread_over else _orientation(points, offset)
    if transposed is None:
        raise statement.refusal(
            f"its threads must hold 8x8 matrices as wgmma does, but it has {points.layout}"
        )
    row, first = scope.lane % _SIDE, 0
    while first < points.count:
        count = next(n for n in (4, 2, 1) if first + 2 * n <= points.count)
        element = first + 2 * (scope.lane // _SIDE % count)
        start = at(element + row % 2, row // 2) if transposed else at(element, 4 * row)
        yield range(first, first + 2 * count), scope.indices.value(start, int32), transposed
        first += 2 * count


def _orientation(points: Points, offset: Index) -> bool | None:
    """Whether every matrix is transposed, or none is, judged by every offset there can be; else None."""
    lane = points.scope.lane
    others = every_point(
        leaf for name, leaf in offset.leaves().items() if name not in (*points.numbers, lane.name)
    )
    if others is None:
        return None
    values = {name: column[..., None, None] for name, column in others.items()}
    values |= {name: column[:, None] for name, column in points.numbers.items()} | {
        lane.name: np.arange(WARP)
    }
    found = offset.evaluate(values) + np.zeros((points.count, WARP), int)
    found = found.reshape(-1, 2, _SIDE, 4)  # matrix, element of the pair, lane // 4, lane % 4
    for transposed, axes in ((False, (0, 2, 3, 1)), (True, (0, 3, 1, 2))):
        rows = found.transpose(axes).reshape(-1, _SIDE)
        if (rows == rows[:, :1] // _SIDE * _SIDE + np.arange(_SIDE)).all():
            return transposed
    return None
