"""Finds the register that holds an element, by trying every thread, so no layout is ever taken on trust."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hopsack.codegen.distribute.points import Points
from hopsack.codegen.distribute.scope import Scope
from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import Condition, Index
from hopsack.ir.kernel.values import Value, pick
from hopsack.ir.target import WARP
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.expressions import Read
from hopsack.ir.tile.layouts import Layout, flatten

_NOWHERE = -1


def read_registers(points: Points, tile: t.Tile, read: Read, guards: Sequence[Condition] = ()) -> Value:
    """The registers that hold `read` at each point. Where `guards` fail, any register will do."""
    found = find_registers(points, tile, read, guards)
    assert isinstance(read.source, t.Registers)
    return pick(points.scope.registers[read.source], found if len(set(found)) > 1 else found[:1])


def find_registers(points: Points, tile: t.Tile, read: Read, guards: Sequence[Condition]) -> list[int]:
    """The number of the register that holds `read` at each point."""
    scope, buffer = points.scope, read.source
    assert isinstance(buffer, t.Registers)
    layout = scope.kernel.registers[buffer]
    holder = Points(scope, Layout(layout.digits, {}), layout.local, {d.name: d.symbol for d in layout.local})
    held = table(holder, flatten(layout.coordinates, buffer.shape), layout.valid)
    wanted = table(points, flatten(read.indices, buffer.shape), (*read.guards, *guards))
    assert held is not None
    found = None if wanted is None else _match(held, wanted)
    if found is None:
        raise ScheduleError(
            f"{tile.stage} reads elements of {buffer.name} that its threads do not hold in registers.\n"
            f"  {buffer.name} holds {layout}\n"
            f"  {tile.stage} reads {[value.substitute(points.layout.axes) for value in read.indices]} with "
            f"{', '.join(map(str, (*tile.digits, *points.layout.digits))) or 'no digits'}\n"
            f"  Bind both alike, or keep {buffer.name} in shared memory.",
            buffer.location,
        )
    return found


def written_registers(points: Points, buffer: t.Buffer) -> list[int]:
    """The register of each point, in the statement that computes `buffer`."""
    return [int(register) for register in points.each(points.scope.kernel.registers[buffer].register)]


def table(points: Points, value: Index, guards: Sequence[Condition] = ()) -> Any | None:
    """`value` by element and thread, or -1 where a guard fails; None if it is not known until run time."""
    scope = points.scope
    values = {name: column[:, None] for name, column in points.numbers.items()} | _threads(scope)
    value = points.generic(value)
    if not value.symbols <= values.keys():
        return None
    result = value.evaluate(values)
    for bound in (points.generic(guard.index) for guard in guards):
        if bound.symbols <= values.keys():
            result = np.where(bound.evaluate(values) >= 0, result, _NOWHERE)
    return np.broadcast_to(result, (points.count, scope.role.threads * scope.kernel.cluster))


def _threads(scope: Scope) -> dict[str, Any]:
    rank, thread = np.divmod(np.arange(scope.role.threads * scope.kernel.cluster), scope.role.threads)
    ids = ((scope.rank, rank), (scope.warp, thread // WARP), (scope.lane, thread % WARP))
    return {name: numbers[None, :] for symbol, numbers in ids for name in symbol.symbols}


def _match(held: Any, wanted: Any) -> list[int] | None:
    exact: dict[bytes, list[int]] = defaultdict(list)
    for register, row in enumerate(held):
        exact[row.tobytes()].append(register)
    found = []
    for row in wanted:
        matters = row != _NOWHERE
        fitting = (
            exact.get(row.tobytes())
            or np.flatnonzero((held[:, matters] == row[matters]).all(axis=1)).tolist()
        )
        if not fitting:
            return None
        found.append(fitting[0])
    return found
