"""Works out which iteration owns each element of a placed stage.

An output that is computed inside a consumer must still be stored exactly once, and an input can
share memory with an output only if each element is read by the iteration that overwrites it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hopsack.codegen.nest.footprints import Box, Use
from hopsack.codegen.nest.nests import Nest
from hopsack.codegen.nest.tree import Tree
from hopsack.ir.index import ZERO, Condition, Index, symbols_in, undecided
from hopsack.ir.points import values_taken
from hopsack.ir.tile.expressions import Read
from hopsack.ir.tile.layouts import flatten
from hopsack.scheduler.primitives.axes import reversed_axes
from hopsack.scheduler.primitives.queries import fold_conditions, is_atomic, is_reduction
from hopsack.scheduler.primitives.stage import Stage, decisions_of


class Ownership(NamedTuple):
    guards: list[Condition]
    """Where these hold, the iteration owns the element that it computes."""
    sizes: list[Index]
    """If one of these is 0, no iteration runs, and so no element is owned."""


def ownership(tree: Tree, nest: Nest) -> Ownership | None:
    """The conditions for a nest to visit each element exactly once, or None if there are none."""
    if nest.parent is None:
        return Ownership([], [])
    for reader, use in nest.uses:
        inherited = ownership(tree, reader)
        unread = _unread_axes(tree, nest, reader, use)
        if inherited is None or unread is None:
            continue
        # The owner is the iteration at position 0 of the unread axes, which must be the first of its loops.
        if symbols_in(reader.position[axis] for axis in unread) & _reversed_symbols(tree):
            continue
        if unread and reader.is_peeled:  # nor does a peeled row start at position 0
            continue
        guards = [*inherited.guards, *(reader.position[axis] <= 0 for axis in unread)]
        spanned = set[str]()
        if isinstance(nest.footprint, Box):
            if not _fills(tree, nest, nest.footprint, reader, use):
                continue
        else:
            spanned = symbols_in(nest.coordinates)
            guards += [bound.condition for bound in reader.bounds if not bound.is_edge]
        first = {name: 0 for name in nest.inner if name not in spanned}
        sizes = tree.sizes(reader.leader)
        guards = list(undecided(guard.substitute(first) for guard in guards))
        return Ownership(guards, inherited.sizes + [sizes[axis] for axis in unread])
    return None


def _reversed_symbols(tree: Tree) -> set[str]:
    """The symbols of the loops that `reverse` made, or that were made from those."""
    axes = {axis for nest in tree.nests for axis in reversed_axes(decisions_of(nest.leader).relations)}
    return {name for name, loop in tree.symbols.items() if loop.axis in axes}


def _unread_axes(tree: Tree, nest: Nest, reader: Nest, use: Use) -> list[int] | None:
    """The reader's axes that a use does not vary with; None unless the use only permutes the others."""
    if fold_conditions(reader.leader):
        return None
    sizes = tree.sizes(reader.leader)
    unread = [axis for axis, size in enumerate(sizes) if size.value != 1]
    for value, size in zip(use.indices, tree.sizes(nest.leader), strict=False):
        match = next((a for a in unread if reader.position[a] is value and sizes[a] is size), None)
        if match is not None:
            unread.remove(match)
        elif value is not ZERO or size.value != 1:
            return None
    return unread


def _fills(tree: Tree, nest: Nest, box: Box, reader: Nest, use: Use) -> bool:
    """Whether in every iteration the use touches the whole box, short of the tensor's edge."""
    inner = set(nest.inner)
    cuts = [bound.condition for bound in reader.bounds if not bound.is_edge]
    if reader.parent is None:  # an iteration that is skipped whole computes nothing
        cuts = [cut for cut in cuts if cut.symbols & inner or not tree.is_uniform(cut, reader)]
    seen = set[str]()
    for offset, extent in zip(box.coordinates(use.indices), box.shape, strict=True):
        static = [cut for cut in cuts if cut.symbols & offset.symbols]
        if not offset.symbols <= inner - seen or values_taken(offset, static) != list(range(extent)):
            return False
        seen |= offset.symbols
    used = symbols_in(use.indices)
    return all(cut.symbols <= inner or cut.symbols.isdisjoint(used) for cut in cuts)


def is_read_in_place(tree: Tree, found: Sequence[tuple[Nest, Read]]) -> bool:
    """Whether an array with these reads has each element read by just the iteration that stores there."""
    root, (nest, read) = tree.nests[0], found[0]
    if len(found) > 1 or (nest is root and len(root.stages) > 1 and _takes_several_statements(root)):
        return False
    assert isinstance(read.source, Stage)
    rank = len(nest.leader.axes)
    if len(read.indices) == rank:
        is_same = read.indices == nest.position[:rank]
    else:  # a root that `reshape` made numbers its elements as its array does
        own = flatten(nest.position[:rank], tree.sizes(nest.leader)[:rank])
        is_same = flatten(read.indices, tree.sizes(read.source)) is own
    return is_same and _is_same_tile(tree, nest)


def is_stored_in_place(tree: Tree, output: Stage) -> bool:
    """Whether each iteration of the root stores `output` at its own position, and only after it has read."""
    root = tree.nests[0]
    if is_atomic(output) or tree.nest_of[output] is not root:  # atomics' arrays are cleared beforehand
        return False

    def moving(stage: Stage) -> list[Index]:
        """The stage's position along its axes of more than one element."""
        along = zip(root.position_of(stage)[: len(stage.axes)], tree.sizes(stage), strict=False)
        return [at for at, size in along if size.value != 1]

    return moving(output) == moving(root.leader)


def _takes_several_statements(nest: Nest) -> bool:
    """Whether the nest's stages take more than one statement to compute."""
    return any(decisions_of(stage).instruction or is_reduction(stage) for stage in nest.stages)


def _is_same_tile(tree: Tree, nest: Nest) -> bool:
    """Whether each iteration computes just the elements that the root stores in it."""
    rank = len(nest.leader.axes)
    for reader, use in nest.uses:
        identical = len(reader.leader.axes) == rank and use.indices == reader.position[:rank]
        if isinstance(nest.footprint, Box):
            fills = _fills(tree, nest, nest.footprint, reader, use)
        else:  # it follows the reader's loops, also where a guard cuts them short
            fills = all(bound.is_edge for bound in reader.bounds)
        if identical and fills and _is_same_tile(tree, reader):
            return True
    return nest.parent is None
