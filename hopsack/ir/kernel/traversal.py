"""Visits the values of kernel IR without recursion, since an expression may be thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hopsack.ir.kernel.statements import Mbarrier, Statement
from hopsack.ir.kernel.values import Call, Join, Pick, Value

_DEFINITIONS = ("result", "results", "counter")


def operands(value: Value) -> tuple[Value, ...]:
    match value:
        case Call():
            return value.args
        case Pick():
            return (value.source,)
        case Join():
            return value.parts
    return ()


def in_order(roots: Iterable[Value]) -> Iterator[Value]:
    """Every node under `roots` once, each after its operands."""
    seen: set[Value] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(operands(value)))


def values_in(statement: Statement) -> Iterator[Value]:
    """The values that a statement itself names, apart from a `result` or `counter` that it defines."""
    for name, field in vars(statement).items():
        for item in field if isinstance(field, tuple) else (field,):
            if isinstance(item, Mbarrier):
                yield item.slot
            elif isinstance(item, Value) and name not in _DEFINITIONS:
                yield item
