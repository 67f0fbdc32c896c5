"""Orders the nodes of a graph without recursion, since a chain of them may be thousands long."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node")


def operands_first(roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Every node under `roots` once, each after its operands, and those from left to right."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(operands(node)))
    return list(done)
