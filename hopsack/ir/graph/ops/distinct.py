"""Proves that the tensors in a key name no element twice, whatever memory holds.

    x[arange(B)[:, None], lengths[:, None] + arange(T)]      distinct if B and T are no longer than x's axes

Two elements of a selection differ along some axis. If a tensor steps by one along it, and otherwise varies
only along axes in which they agree, its two numbers differ by less than the size of the array's axis.
The positions that a sort gives differ along its axis too, but not once anything is added to them.
"""

from __future__ import annotations

from typing import NamedTuple

from hopsack.ir.graph import nodes as g
from hopsack.ir.graph.ops.nodes import spread
from hopsack.ir.graph.ops.selection import Selection
from hopsack.ir.index import ONE, ZERO, Condition, Index, symbols_in, undecided

_DEEPEST = 8
"""How many operations back the arithmetic on a tensor of indices is followed."""
_NO_WRAP = 2**31
"""Along an axis no longer than this, 32-bit sums that wrap around still name different elements."""


class _Form(NamedTuple):
    """An integer tensor as `known`, an index of positions, plus a part that varies only along `others`."""

    known: Index
    others: frozenset[str] = frozenset()
    is_permuted: bool = False
    """Whether it is not that sum, but a permutation of `known` that varies only along `others`."""


def distinct_if(found: Selection) -> tuple[Condition, ...] | None:
    """Conditions on sizes under which no element is selected twice, or None if none are known."""
    left = {g.position(axis).name: axis for axis in found.tensor_axes if found.shape[axis] is not ONE}
    at = tuple(map(g.position, range(len(found.shape))))
    picks = [pick for pick in found.picks if not pick.is_slice]
    forms = [_form(spread(pick.numbers, pick.along, found.shape).node, at, _DEEPEST) for pick in picks]
    conditions: list[Condition] = []
    for _ in range(len(left)):
        for pick, form in zip(picks, forms, strict=True):
            steps, _ = form.known.partition(left)
            for name, axis in list(left.items()) if form.others.isdisjoint(left) else ():
                if steps is at[axis] or steps is -at[axis]:
                    conditions += found.shape[axis] <= pick.size, pick.size <= _NO_WRAP
                    del left[name]
    return None if left or any(condition.never for condition in conditions) else undecided(conditions)


def _form(node: g.Node, at: tuple[Index, ...], depth: int) -> _Form:
    """The form of the element of `node` at the position `at`."""
    here = {g.position(axis).name: value for axis, value in enumerate(at)}
    match node.operation if depth and node.dtype.is_integer and node.dtype.bits >= 32 else None:
        case g.Fill():
            return _Form(ZERO)
        case g.Count(value):
            return _Form(value.substitute(here))
        case g.View(indices):
            return _form(node.operands[0], tuple(x.substitute(here) for x in indices), depth - 1)
        case g.Convert():
            return _form(node.operands[0], at, depth - 1)
        case g.Sort(axis, run=None):
            return _Form(at[axis], frozenset(symbols_in(at[:axis] + at[axis + 1 :])), is_permuted=True)
        case g.Elementwise("add" | "subtract" as function):
            a, b = (_form(operand, at, depth - 1) for operand in node.operands)
            if not (a.is_permuted or b.is_permuted):
                known = a.known + b.known if function == "add" else a.known - b.known
                return _Form(known, a.others | b.others)
        case _:
            pass
    return _Form(ZERO, frozenset(symbols_in(at)))
