"""Turns masks on positions into conditions that the compiler can reason about, and finds what they rule out.

    where(arange(n) <= arange(m)[:, None], x, -inf)     =>     x if n <= m else -inf

A term that a mask rules out counts as the fold's identity, even where a NaN or an infinity among its other
operands would have spread through it: 0 * NaN is taken for 0, and -inf - NaN for -inf.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from hopsack.ir.dtypes import bool_, int64
from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ZERO, Condition, Index, index, maximum, minimum
from hopsack.ir.maths import identity
from hopsack.ir.tile.expressions import (
    Apply,
    Expr,
    IndexValue,
    Literal,
    Mask,
    Weight,
    apply,
    in_order,
    rewrite,
)
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.definitions import Input, Map
from hopsack.scheduler.primitives.expansion import Expansion, is_untouched, moved
from hopsack.scheduler.primitives.lookups import Lookups
from hopsack.scheduler.primitives.queries import nest_of, placed_with, reduction_of, refusal
from hopsack.scheduler.primitives.stage import Stage, decisions_of, define, definition_of

_LARGEST_NUMBER = 2**30
"""A larger constant stays in 64-bit arithmetic, since indices may have only 32 bits."""
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
    "abs": lambda x: maximum(x, -x),
}
_DIVISIONS = {"floor_divide": operator.floordiv, "remainder": operator.mod}
_COMPARISONS: dict[str, Callable[[Index], list[Index]]] = {
    "greater_equal": lambda excess: [excess],
    "greater": lambda excess: [excess - 1],
    "less_equal": lambda excess: [-excess],
    "less": lambda excess: [-excess - 1],
    "equal": lambda excess: [excess, -excess],
    "not_equal": lambda excess: [maximum(excess - 1, -excess - 1)],
}
"""From the left side less the right, the indices that must not be negative."""

_Values: TypeAlias = dict[Condition, float]
"""For each of some conditions, the number that an expression is wherever that one fails."""


# From values to conditions


def lifted(value: Expr) -> Expr:
    """An expanded expression, with its arithmetic on positions as indices and its masks as `Mask`s."""
    return rewrite([value], _lift)[0]


def _lift(node: Expr) -> Expr:
    if not isinstance(node, Apply):
        return node
    if node.function == "where":
        return _as_mask(*node.args) or node
    args = [found for found in map(_as_index, node.args) if found is not None]
    if node.dtype is not int64 or len(args) < len(node.args):
        return node
    if node.function in _DIVISIONS and (args[1].value or 0) > 0:
        return IndexValue(int64, _DIVISIONS[node.function](*args))
    is_linear = node.function != "multiply" or not all(arg.terms for arg in args)
    if node.function in _ARITHMETIC and is_linear:
        result = _ARITHMETIC[node.function](*args)
        if max(abs(number) for number in (result.constant, *(c for _, c in result.terms))) <= _LARGEST_NUMBER:
            return IndexValue(int64, result)
    return node


def _as_index(node: Expr) -> Index | None:
    if isinstance(node, IndexValue):
        return node.index
    is_small = isinstance(node, Literal) and node.dtype is int64 and abs(node.number) <= _LARGEST_NUMBER
    return index(int(node.number)) if is_small and isinstance(node, Literal) else None


def _as_mask(test: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    if _constant(otherwise) is None:
        test, then, otherwise = apply("bitwise_invert", test), otherwise, then
    bounds, others = _conjuncts(test, is_negated=False)
    if not bounds or _constant(otherwise) is None:
        return None
    for other in others:
        then = apply("where", other, then, otherwise)
    return masked(then, otherwise, [bound >= 0 for bound in bounds])


def masked(value: Expr, fill: Expr, conditions: Sequence[Condition]) -> Mask:
    """`value` where all `conditions` hold and `fill` elsewhere, as one mask even if `value` is one already."""
    if isinstance(value, Mask) and _constant(value.args[1]) == _constant(fill):
        value, conditions = value.args[0], (*value.conditions, *conditions)
    return Mask(value.dtype, (value, fill), tuple(dict.fromkeys(conditions)))


def _conjuncts(test: Expr, *, is_negated: bool) -> tuple[list[Index], list[Expr]]:
    """Parts a test into indices that must not be negative, and other tests that must hold too."""
    if isinstance(test, Apply) and test.dtype is bool_:
        function, sides = test.function, [x for x in map(_as_index, test.args) if x is not None]
        if function == "bitwise_invert":
            return _conjuncts(test.args[0], is_negated=not is_negated)
        if function in _COMPARISONS and len(sides) == 2:
            bounds = _COMPARISONS[function](sides[0] - sides[1])
            return [-reduce(minimum, bounds) - 1] if is_negated else bounds, []
        if function in ("bitwise_and", "bitwise_or"):
            (a, rest_a), (b, rest_b) = (_conjuncts(arg, is_negated=is_negated) for arg in test.args)
            if (function == "bitwise_and") != is_negated:
                return a + b, rest_a + rest_b
            if not rest_a and not rest_b:
                return [maximum(reduce(minimum, a), reduce(minimum, b))], []
    return [], [apply("bitwise_invert", test) if is_negated else test]


def _constant(node: Expr) -> float | None:
    """The number that a node is, if it is a literal, or a cast of one that no float type changes."""
    if isinstance(node, Apply) and node.function == "cast":
        return _through(node, [_constant(node.args[0])])
    return node.number if isinstance(node, Literal) else None


def _with_masks(body: Expr, expand: Expansion, lift: Callable[[Expr], Expr | None]) -> Expr:
    """A stage's body with each `where` on positions as a `Mask`. `lift` may change or turn down its test."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Mask):
            return masked(node.args[0], node.args[1], node.conditions)
        if not (
            isinstance(node, Apply) and node.function == "where" and (test := lift(expand(node.args[0])))
        ):
            return node
        plain = [x if _constant(x := expand(arm)) is not None else arm for arm in node.args[1:]]
        return _as_mask(lifted(test), *plain) or node

    return rewrite([body], change)[0]


def with_loaded_masks(lookups: Lookups, stage: Stage) -> Expr:
    """The stage's body, with a `Mask` for each `where` that compares positions with integers from memory."""
    found = definition_of(stage)
    assert not isinstance(found, Input)
    return _with_masks(found.body, lookups.expansion, lambda test: lookups.lift(test, stage))


def _lift_masks(fold: Stage) -> None:
    """Rewrites each `where` on positions among the maps that a reduction reads as a `Mask`."""
    expand, pending, seen = Expansion(is_untouched), list(fold.producers), set[Stage]()
    while pending:
        found = definition_of(stage := pending.pop())
        if stage not in seen and isinstance(found, Map):
            seen.add(stage)
            define(stage, replace(found, body=_with_masks(found.body, expand, lambda test: test)))
            pending += stage.producers


# What a mask rules out


def skip(stage: Stage, axis: Axis) -> None:
    """The `skip` primitive. Lowering proves it again, for the stages that then share the loop."""
    stages = nest_of(stage)
    if not needed_conditions(stages, lambda source: True, Lookups(lambda source: True, lambda source: True)):
        raise nothing_to_skip(stages)
    for member in stages:
        _lift_masks(member)
    decisions_of(stage).skipped += (axis,)


def nothing_to_skip(stages: Sequence[Stage]) -> ScheduleError:
    return refusal(
        stages[0],
        f"skip finds no mask on positions that makes the terms of {' and '.join(map(str, stages))} count for "
        "nothing. It needs a `where` on comparisons of `arange`s, computed in the same kernel, whose other "
        "value is 0 in a sum or a product, or -inf in a maximum or before an exponential.",
        "skip",
    )


def needed_conditions(
    stages: Sequence[Stage], through: Callable[[Stage], bool], lookups: Lookups
) -> list[Condition]:
    """Conditions on the first stage's position. Where one fails, the term of every stage is its identity.

    The stages are reductions that share their loops. Their terms are followed through the maps `through`.
    """
    leader, expand = stages[0], Expansion(through, partial(with_loaded_masks, lookups))
    at = {axis: position(number) for number, axis in enumerate(leader.axes + leader.reduce_axes)}
    found: list[list[Condition]] = []
    for stage in stages:
        fold, pairing = reduction_of(stage), placed_with(stage)
        term = with_loaded_masks(lookups, stage)
        term = moved(term, [at[x] if x else ZERO for x in pairing.axes]) if pairing else term
        neutral = identity(fold.reducer, term.dtype)
        values = _masked_values(lifted(expand(term)))
        found.append([condition for condition, number in values.items() if number == neutral])
    return [condition for condition in found[0] if all(condition in own for own in found)]


def _masked_values(root: Expr) -> _Values:
    values: dict[Expr, _Values] = {}
    for node in in_order([root]):
        own = values[node] = {}
        for condition in dict.fromkeys(c for arg in node.args for c in values[arg]):
            number = _through(node, [values[arg].get(condition, _constant(arg)) for arg in node.args])
            own |= {} if number is None else {condition: number}
        if isinstance(node, Mask) and (fill := _constant(node.args[1])) is not None:
            own |= dict.fromkeys(node.conditions, fill)
    return values[root]


def _through(node: Expr, args: Sequence[float | None]) -> float | None:
    """What `node` gives if that is zero or infinite, from those of its arguments that are known."""
    x, y = args[0], args[-1]
    name = "exp" if isinstance(node, Weight) else "where" if isinstance(node, Mask) else None
    match node.function if isinstance(node, Apply) else name:
        case "where":
            return y if args[-2] == y else None
        case "cast" if x == 0 or (x in (math.inf, -math.inf) and node.dtype.is_float and node.dtype.bits > 8):
            return x
        case "exp" | "exp2" if x == -math.inf:
            return 0.0
        case "negative" if x is not None and node.dtype.is_float:
            return -x
        case "multiply" if 0 in args:
            return 0.0
        case "divide" if x == 0:
            return 0.0
        case "multiply" | "divide" if x == -math.inf and y is not None and 0 < y < math.inf:
            return x
        case "multiply" if y == -math.inf and x is not None and x > 0:
            return y
        case "add" if -math.inf in args:
            return -math.inf
        case "subtract" if x == -math.inf:
            return x
        case "add" | "subtract" if x == y == 0:
            return 0.0
        case _:
            return None
