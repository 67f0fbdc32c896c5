"""Keeps a Python int whole after a run-time branch or loop has made a run-time value of it.

Such an int is a weak int64, and promotion would cut it down to the type of whatever it meets. A constant
that does not fit is refused, but this one's value is not known. So it takes the other type only if it
is known to fit, and is otherwise made an int64 in its own right.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hopsack.compiler.language.trace import Bounds, Trace, position_in
from hopsack.ir.dtypes import DType, bool_, int64, uint32, uint64
from hopsack.ir.graph import nodes as g
from hopsack.ir.graph import ops
from hopsack.ir.graph.ops.arguments import is_int
from hopsack.ir.graph.promotion import promote
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.kernel.messages import send
from hopsack.ir.kernel.values import BLOCKS

ANY: Bounds = (-(2**63), 2**63 - 1)
COUNTER: Bounds = (-(2**31), 2**31 - 1)
"""What an int is taken to stay within, if it starts small and only ever moves by small steps."""
_SMALL: Bounds = (-(2**16), 2**16)
_COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
_MODULAR = frozenset({"add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"})
"""The operations whose low bits depend only on the low bits of their operands."""


def is_python_int(x: object) -> bool:
    """Whether `x` is a run-time value that stands for one of Python's ints."""
    return isinstance(x, Tensor) and x.node.weak and x.dtype.is_integer


def bounds_of(trace: Trace, numbers: Iterable[Any]) -> Bounds:
    """The least and the greatest that any of these ints, constant or not, can be."""
    return _hull(_bounds(trace, x.node) if isinstance(x, Tensor) else (int(x), int(x)) for x in numbers)


def fits(trace: Trace, x: Tensor, dtype: DType) -> bool:
    limits = np.iinfo(dtype.numpy)
    return _within(_bounds(trace, x.node), (limits.min, limits.max))


def kept_whole(trace: Trace, operation: str, operands: Sequence[Any]) -> list[Any]:
    """The operands of an elementwise `operation`, such that promotion loses nothing of a Python int."""
    if operation == "where":
        return [*operands[:1], *kept_whole(trace, "choice", operands[1:])]
    typed = [x.dtype for x in operands if isinstance(x, Tensor) and not x.node.weak]
    if not typed or not any(map(is_python_int, operands)):
        return list(operands)
    dtype = reduce(promote, typed)
    if not dtype.is_integer or dtype is int64:
        return list(operands)
    if operation.endswith("_shift") and is_python_int(operands[1]):  # from 64 on, all counts do the same
        return [operands[0], ops.minimum(operands[1], 64)]
    if dtype in (uint32, uint64) and operation in _MODULAR:  # hashes and generators count on the wrap
        return list(operands)

    def is_safe(x: Tensor) -> bool:
        is_assumed = operation in _COMPARISONS and _bounds(trace, x.node) == COUNTER
        return fits(trace, x, dtype) and not is_assumed

    if all(map(is_safe, filter(is_python_int, operands))):
        return list(operands)
    if dtype is not uint64:
        return [x.astype(int64) if is_python_int(x) else x for x in operands]
    if operation not in _COMPARISONS:
        return list(operands)
    # No type holds both. A negative int compares with any uint64 as 0 does with 1.
    is_negative = next(filter(is_python_int, operands)) < 0
    return [ops.where(is_negative, int(not is_python_int(x)), x) for x in operands]


def is_never_negative(trace: Trace, x: Tensor) -> bool:
    """Whether `x` is unsigned, or a sum or product of sizes, positions and such constants."""

    def check(node: g.Node) -> bool:
        if node.dtype.kind == "uint":
            return True
        if leaf := trace.leaves.get(node):
            if isinstance(leaf.origin, g.Node):
                return check(leaf.origin)
            return bool(position_in(leaf.value)) or (leaf.origin is not None and leaf.origin.lo >= 0)
        match node.operation:
            case g.Fill(number):
                return number >= 0
            case g.Convert(explicit=False) | g.View() | g.Elementwise("add" | "multiply" | "floor_divide"):
                return all(map(check, node.operands))
            case _:  # nothing is known of any other operation
                return False

    return check(x.node)


def is_never_zero(trace: Trace, x: Tensor) -> bool:
    """Whether `x` is the number of the grid's blocks or threads. Any larger product might wrap to 0."""

    def check(node: g.Node, *, may_scale: bool) -> bool:
        if leaf := trace.leaves.get(node):
            if isinstance(leaf.origin, g.Node):
                return check(leaf.origin, may_scale=may_scale)
            return position_in(leaf.value) is BLOCKS
        if not may_scale or node.operation != g.Elementwise("multiply"):
            return False
        count, factor = node.operands
        is_block_size = _bounds(trace, factor) == (trace.builder.block, trace.builder.block)
        return is_block_size and check(count, may_scale=False)

    return check(x.node, may_scale=True)


def _bounds(trace: Trace, root: g.Node) -> Bounds:
    found: dict[g.Node, Bounds] = {}
    for node in g.in_order((root,)):
        leaf = trace.leaves.get(node)
        if leaf and not leaf.bounds and node.weak and isinstance(leaf.origin, g.Node):
            leaf.bounds = _bounds(trace, leaf.origin)
        found[node] = (leaf and leaf.bounds) or _bounds_from(node, [found[x] for x in node.operands])
    return found[root]


def _bounds_from(node: g.Node, operands: list[Bounds]) -> Bounds:
    if node.dtype is bool_:
        return 0, 1
    if not node.dtype.is_integer:
        return ANY
    match node.operation, operands:
        case g.Fill(number), _:
            return int(number), int(number)
        case g.Convert() | g.View(), [source]:
            return source
        case g.Elementwise("where" | "minimum" | "maximum"), [*_, a, b]:
            return _hull((a, b))
        case g.Elementwise("remainder" | "bitwise_and"), [_, (low, high)] if low >= 0:
            return 0, high
        case g.Elementwise("add" | "subtract" | "floor_divide" | "negative" | "abs"), _:
            large = [bounds for bounds in operands if not _within(bounds, _SMALL)]
            return COUNTER if large in ([], [COUNTER]) else ANY
        case _:  # nothing is known of any other operation
            return ANY


def _hull(bounds: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*bounds, strict=True)
    return min(lows), max(highs)


def _within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def base_of_power(trace: Trace, base: Any, exponent: Any) -> Any:
    """Python's power of ints is a float if the exponent is negative, as that of `2 ** -k` is taken to be."""
    is_integer = base.dtype.is_integer if isinstance(base, Tensor) else is_int(base)
    if not (is_integer and isinstance(exponent, Tensor) and exponent.dtype.kind == "int"):
        return base
    if exponent.node.operation == g.Elementwise("negative"):
        return base * 1.0
    if trace.debug and not exponent.ndim:
        with trace.builder.when(trace.condition(exponent < 0)):
            send(trace.builder, "fault", "An integer has a negative exponent. Make the base a float.", ())
    return base


def as_numbers(trace: Trace, operation: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Two bools as ints, where Python counts with them. NumPy and fusions take their `or` for a sum."""
    are_bools = all(
        x.dtype is bool_ and not x.ndim if isinstance(x, Tensor) else isinstance(x, bool) for x in (a, b)
    )
    counts = operation == "subtract" or (
        operation == "add" and are_bools and all(map(trace.is_plain, (a, b)))
    )
    return (a + 0, b + 0) if are_bools and counts else (a, b)
