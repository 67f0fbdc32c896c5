"""Decides where a fusion may use the hardware's approximations, so that they cannot show.

An approximation has a relative error of at most 2**-16. It is allowed where every use of its value ends
in a rounding to a narrow float, by way of operations that do not magnify a relative error. A product
does not; a difference, a logarithm, an exponential and a comparison can, without limit.
"""

from __future__ import annotations

from typing import assert_never

from hopsack.ir.dtypes import float32
from hopsack.ir.graph.nodes import (
    Concat,
    Contract,
    Convert,
    Count,
    Elementwise,
    Fill,
    Gather,
    Graph,
    GroupOfRow,
    Input,
    Node,
    Reduce,
    ScalarInput,
    Scan,
    Scatter,
    Sort,
    View,
)

APPROXIMATED = frozenset({"exp", "exp2", "sigmoid", "tanh", "erf", "erfc", "sqrt", "divide"})
_MOST_ERRORS = 8
"""How many approximations may add up in one value. Together they make a quarter of float16's last place."""

_ADDS_ERRORS = frozenset({"multiply", "divide"})
_KEEPS_ERRORS = frozenset({"negative", "abs", "sqrt", "rsqrt", "tanh", "erf", "maximum", "minimum", "where"})
_NEVER_NEGATIVE = frozenset({"abs", "exp", "exp2", "sigmoid", "erfc", "sqrt", "rsqrt"})
_KEEPS_SIGN = frozenset({"add", "multiply", "divide", "minimum", "where", "tanh", "erf", "copy"})


def approximable(graph: Graph) -> set[Node]:
    """The nodes that may be computed approximately."""
    nodes, outputs = graph.nodes(), set(graph.outputs)
    magnifying = _magnifying(nodes)
    exposed = {node for node in outputs if not node.dtype.is_narrow}
    for node in reversed(nodes):
        if node.dtype.is_narrow and (node in outputs or node.operation == Convert(explicit=True)):
            exposed.discard(node)
        if isinstance(node.operation, Contract):  # which rounds its narrow operands
            exposed.update(operand for operand in node.operands if not operand.dtype.is_narrow)
        elif node in exposed or node in magnifying:
            exposed.update(node.operands)
    return {node for node in nodes if node not in exposed and _has_approximation(node)}


def _magnifying(nodes: list[Node]) -> set[Node]:
    """The nodes whose relative error may be much larger than that of their operands."""
    not_negative = _not_negative(nodes)
    magnifying, errors = set(), dict[Node, int]()
    for node in nodes:
        function, inherited = _function(node), [errors[operand] for operand in node.operands]
        cannot_cancel = function == "add" and not_negative.issuperset(node.operands)
        is_gentle = function in _ADDS_ERRORS or function in _KEEPS_ERRORS or function == "copy"
        count = sum(inherited) if function in _ADDS_ERRORS else max(inherited, default=0)
        errors[node] = count + _has_approximation(node)
        if (
            not (is_gentle or cannot_cancel)
            or node.dtype.computed is not float32
            or errors[node] > _MOST_ERRORS
        ):
            magnifying.add(node)
            errors[node] = _has_approximation(node)
    return magnifying


def _not_negative(nodes: list[Node]) -> set[Node]:
    """The floats that are sure not to be below zero."""
    found: set[Node] = set()
    for node in nodes:
        function = _function(node)
        values = node.operands[1:] if function == "where" else node.operands
        if node.dtype.is_float and (
            function in _NEVER_NEGATIVE
            or (isinstance(node.operation, Fill) and node.operation.number >= 0)
            or (function in _KEEPS_SIGN and found.issuperset(values))
            or (function == "maximum" and not found.isdisjoint(values))
            or (function == "multiply" and values[0] is values[1])
        ):
            found.add(node)
    return found


def _function(node: Node) -> str | None:
    """What a node does to numbers: a function's name, "copy" if it only moves them, or None for all else."""
    match node.operation:
        case Elementwise(function):
            return function
        case Reduce(reducer):  # a product adds up any number of errors
            return None if reducer == "multiply" else reducer
        case Scatter(reducer=reducer):
            return None if reducer else "copy"
        case Scan():
            return "add"
        case Sort() | GroupOfRow():
            return None
        case View() | Concat() | Gather() | Convert():
            return "copy"
        case Input() | ScalarInput() | Fill() | Count() | Contract():
            return None
        case _:
            assert_never(node.operation)


def _has_approximation(node: Node) -> bool:
    return node.dtype.computed is float32 and _function(node) in APPROXIMATED
