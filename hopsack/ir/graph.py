"""The fusion graph: what to compute, with nothing said about how.

The public operations are built from the few kinds of node below. Operands of an elementwise node
or a contraction are already broadcast, by `View` nodes, and already promoted, by `Convert` nodes.

A node of a narrow float type stands for a float32 value, which is rounded only by an explicit
`Convert`, as the operand of a `Contract` or of a bitcast, and as an output.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import Location
from hopsack.ir.index import Index, symbol


def position(axis: int) -> Index:
    """Stands for the position along an axis of the node being defined."""
    return symbol(f"@{axis}")


@dataclass(frozen=True)
class Input:
    """An array that the caller passes. Each size is a constant or a lone symbol."""


@dataclass(frozen=True)
class ScalarInput:
    """A number that the caller passes; its shape is ()."""


@dataclass(frozen=True, eq=False)
class Fill:
    """The same number everywhere, in the node's computed type: a narrow float is not rounded."""

    number: bool | int | float


@dataclass(frozen=True, eq=False)
class Count:
    """An index of positions and sizes, as int64: an `arange`, or the length of an axis."""

    value: Index


@dataclass(frozen=True)
class Elementwise:
    """One of `maths.FUNCTIONS` other than `cast`, of operands of the node's shape."""

    function: str


@dataclass(frozen=True)
class Convert:
    """A cast to the node's type. One that only promotes an operand is not `explicit`, and never rounds."""

    explicit: bool = True


@dataclass(frozen=True, eq=False)
class View:
    """The operand at these indices of positions and sizes: a permutation, broadcast, slice or reshape."""

    indices: tuple[Index, ...]


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True, eq=False)
class Gather:
    """The first operand at `indices`, where None stands for the second operand's element.

    That operand has an integer type and the node's shape. Negative values count from the end, and
    those out of range give NaN, or 0 in a type without it.
    """

    indices: tuple[Index | None, ...]


@dataclass(frozen=True)
class Reduce:
    """Folds `axes` away with one of `maths.REDUCERS`, in the computed type of both node and operand."""

    reducer: str
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Contract:
    """A sum of products of two operands, as in einsum.

    `left` and `right` label each operand's axes, no label twice in one operand. Label `i` below the
    node's rank is its axis `i`; higher labels are summed over, and both operands have them. An
    operand broadcasts by lacking a label. Operands keep their own types, and are rounded to them;
    products and sums are in the node's computed type. With "tf32", float32 operands are first
    rounded to 10 bits of mantissa, to nearest with ties away from zero.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    precision: Literal["tf32"] | None = None


Operation: TypeAlias = (
    Input | ScalarInput | Fill | Count | Elementwise | Convert | View | Concat | Gather | Reduce | Contract
)


@dataclass(eq=False)
class Node:
    operation: Operation
    operands: tuple[Node, ...] = field(repr=False)
    shape: tuple[Index, ...]
    dtype: DType
    location: Location | None = None
    name: str | None = None
    """Unique in its graph. Inputs always have one, and other nodes if the user gave one."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A finished fusion. No node is an output twice, or both an input and an output."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    name: str = "fusion"

    def nodes(self) -> list[Node]:
        """The inputs and all that the outputs need, each after its operands."""
        return in_order((*self.inputs, *self.outputs))


def in_order(roots: Iterable[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)
