"""Visits the values of kernel IR without recursion, since an expression may be thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hopsack.ir.kernel.statements import Mbarrier, Statement
from hopsack.ir.kernel.values import (
    Call,
    Constant,
    Join,
    Parameter,
    Pick,
    Register,
    SharedAddress,
    Special,
    Value,
)
from hopsack.ir.order import operands_first

_DEFINITIONS = ("result", "results", "counter")


def operands(value: Value) -> tuple[Value, ...]:
    match value:
        case Call():
            return value.args
        case Pick():
            return (value.source,)
        case Join():
            return value.parts
        case Register() | Constant() | Special() | Parameter() | SharedAddress():
            return ()
        case _:
            raise TypeError(f"{type(value).__name__} is not a value of kernel IR.")


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Every node under `roots` once, each after its operands."""
    return operands_first(roots, operands)


def values_in(statement: Statement) -> Iterator[Value]:
    """The values that a statement itself names, apart from a `result` or `counter` that it defines."""
    for name, field in vars(statement).items():
        for item in field if isinstance(field, tuple) else (field,):
            if isinstance(item, Mbarrier):
                yield item.slot
            elif isinstance(item, Value) and name not in _DEFINITIONS:
                yield item
