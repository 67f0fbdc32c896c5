"""Orders the nodes of a graph without recursion, since a chain of them may be thousands long."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node")


def operands_first(roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Every node under `roots` once, each after its operands, and those from left to right."""
    done: dict[Node, None] = {}
    path: list[Node] = []
    waiting = [iter(roots)]  # the roots that are still to be visited, and such operands of each of `path`
    while waiting:
        for node in waiting[-1]:
            if node in done:
                continue
            if below := operands(node):
                path.append(node)
                waiting.append(iter(below))
                break
            done[node] = None
        else:
            waiting.pop()
            if path:
                done[path.pop()] = None
    return list(done)
