"""Overwrites the parts of a tile that are a number, and not what TMA has loaded there.

    v_s[n, d] = v[n, d], but 0 where n >= lengths[b]      =>      if the tile crosses that length:
                                                                    once it has landed, store the zeros

The threads that fill the ring do this before they mark the slot full, so its readers know nothing of it.
"""

from __future__ import annotations

from math import gcd, prod

from hopsack.codegen.distribute import memory
from hopsack.codegen.distribute.points import Points
from hopsack.codegen.distribute.scope import Scope
from hopsack.ir.index import Index, undecided
from hopsack.ir.kernel.values import constant
from hopsack.ir.target import VECTOR_BYTES
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import Digit, Layout

_SIDE_BY_SIDE = 8
"""How many stores a thread makes in each iteration. More would take registers that a producer lacks."""


def store_blanks(scope: Scope, transfer: t.Transfer) -> None:
    """Deals the tile out to the role's threads in vectors, neighbours taking neighbouring ones."""
    (write,), threads, names = transfer.writes, scope.role.threads, scope.kernel.names
    order = [write.indices[axis] for axis in scope.kernel.shared[write.buffer].order]
    axes = [axis for value in order for axis in transfer.tile.axes if axis.name in value.symbols]
    width = VECTOR_BYTES // write.buffer.dtype.itemsize
    vectors = prod(axis.extent for axis in axes) // width
    parts = 1 if vectors % threads else gcd(vectors // threads, _SIDE_BY_SIDE)
    steps = -(-vectors // parts // threads)
    part, element = (Digit.of(names.new(name), n, "local") for name, n in (("part", parts), ("v", width)))
    with scope.builder.loop("step", steps) as counter:
        step = scope.indices.bind("step", counter, steps - 1)
        vector = (part.symbol * steps + step) * threads + scope.thread
        flat, coordinates = vector * width + element.symbol, dict[str, Index]()
        for axis in reversed(axes):
            coordinates[axis.name], flat = flat % axis.extent, flat // axis.extent
        local = [digit for digit in (part, element) if digit.extent > 1]
        points = Points(scope, Layout((), coordinates), local, {})
        for blank in transfer.blanks:
            guards = undecided([vector < vectors, blank.where])
            memory.store(points, write, constant(write.buffer.dtype, blank.number), guards)
